"""Multi-turn reinforcement learning for tool-using language-model agents, in JAX.

The names in `__init__.pyi` are the public interface. Each is imported on first use, so that
`import mtrl_jax` loads neither JAX, MLflow nor transformers.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
