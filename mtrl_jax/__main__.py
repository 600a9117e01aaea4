from mtrl_jax.cli import main

main()
