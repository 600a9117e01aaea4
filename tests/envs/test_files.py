import csv
import gzip
import io
import json
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
from helpers import Puppet, play, write_sop
from hypothesis import given
from hypothesis import strategies as st

from mtrl_jax import Environment, UserError, load_environment
from mtrl_jax.envs import tables
from mtrl_jax.envs.datasets import read_prompts
from mtrl_jax.envs.mixture import Mixture
from mtrl_jax.envs.tables import read_table
from mtrl_jax.io.files import MAX_FILE_BYTES, read_text
from mtrl_jax.recipe import load_recipe, parse_overrides
from mtrl_jax.training.conversation_files import read_conversations
from mtrl_jax.training.warm_start import tokenize

COLUMNS = ["order_id", "note", "action"]
ROWS = [["007", "café, “now”; twice\nplease", "None"], ["08", "", "NA"]]


def saved(header=COLUMNS, rows=ROWS, above="", encoding="utf-8", **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(
        [header, *rows]
    )
    return (above + text.getvalue()).encode(encoding)


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


@pytest.mark.parametrize(
    "content",
    [
        saved(),
        saved(encoding="utf-8-sig"),
        saved(quoting=csv.QUOTE_ALL).replace(b'","', b'", "'),
        saved().replace(b"\n", b"\r\n"),
        saved(delimiter=";", encoding="cp1252"),
        saved(delimiter="\t", encoding="utf-16"),
        saved(encoding="utf-16-le"),
        saved(above="Orders, by week\n,,\n"),
        saved(above="sep=;\n", delimiter=";"),
        saved(rows=[[], ROWS[0], ["", " ", ""], ROWS[1], []]),
        saved(header=["Order ID", " NOTE ", "Action"]),
        saved(header=["", *COLUMNS], rows=[[n, *row] for n, row in enumerate(ROWS)]),
    ],
    ids=range(12),
)
def test_a_table_reads_the_same_however_it_was_saved(content):
    table = read_table(write("t.csv", content), COLUMNS)
    assert list(table.values()) == [dict(zip(COLUMNS, row, strict=True)) for row in ROWS]


@given(
    st.lists(
        st.lists(st.text(',;\t"\n aé0', max_size=6), min_size=2, max_size=2), min_size=1, max_size=4
    ),
    st.sampled_from(",;\t"),
)
def test_any_cells_round_trip(cells, delimiter):
    rows = [[str(number), *row] for number, row in enumerate(cells)]
    table = read_table(write("t.csv", saved(rows=rows, delimiter=delimiter)), COLUMNS)
    assert [list(row.values()) for row in table.values()] == rows


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", "order_id,action\n1,a\n2,b,c\n", "t.csv, line 3: 3 cells"),
        ("t.csv", 'order_id,action\n1,"a\n2,b\n', "t.csv, line 2: .*quotes"),
        ("t.csv", "Order ID,order_id\n1,2\n", "two columns are named 'order_id'"),
        ("t.csv", gzip.compress(b"note\n", mtime=0), "line 1: not text"),
        ("t.csv", "order_id,action\n1,pack\0\n2,ship\n", "line 2: a NUL"),
        ("t.jsonl", '[\n{"a": 1}\n]', "holds one list .json"),
        ("t.csv", "order_id,action\n", "no rows"),
        ("t.jsonl", '{"a": 1}\n{"a":\n', "t.jsonl, line 2: not valid JSON"),
        ("t.json", "[" * 100_000, "too deep"),
        ("t.parquet", "text", "not a readable Parquet"),
    ],
    ids=range(10),
)
def test_an_ambiguous_table_is_refused_with_its_place(name, content, cause):
    with pytest.raises(UserError, match=cause):
        read_table(write(name, content), COLUMNS)


def test_a_huge_file_is_refused_unread():
    with open("t.csv", "wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(UserError, match="limit of 256 MB"):
        read_table(Path("t.csv"))


SENTENCES = {
    "cp1251": ["Где мой заказ?", "Посылка пришла повреждённой", "Верните деньги"],
    "cp932": ["注文はどこですか。", "荷物が壊れて届きました", "返金してください"],
    "gbk": ["我的订单在哪里", "包裹送到时已经损坏", "请退款"],
    "cp949": ["제 주문은 어디에 있나요", "소포가 파손되어 도착했습니다", "환불해 주세요"],
    "cp1250": ["Kde je moje objednávka?", "Balík přišel poškozený", "Vraťte mi peníze"],
    "cp1252": ["Où est ma commande ?", "Le colis est arrivé abîmé", "Rendez-moi 5 €"],
}


@pytest.mark.parametrize("encoding", SENTENCES)
def test_a_table_in_a_windows_code_page_is_read_and_the_guess_is_shown(tmp_path, encoding):
    folder = write_sop(tmp_path / "sop", inputs=["order_id", "state"])
    rows = [[number, text, "pack"] for number, text in enumerate(SENTENCES[encoding])]
    content = saved(["order_id", "state", "action"], rows, encoding=encoding)
    write(folder / "test_set_with_outputs.csv", content)
    env = load_environment(folder)
    assert [task.data["state"] for task in env.all_tasks] == SENTENCES[encoding]
    assert [finding.code for finding in env.findings] == ["encoding_guessed"]


@pytest.mark.parametrize(
    "text",
    ["", "a", "\x1b[31mred\x1b[0m", "<meta charset=gbk> é", "~{ +AGE-", "a " * 150_000 + "é"],
    ids=range(6),
)
def test_utf_8_is_never_taken_for_something_else(text):
    assert read_text(write("t.txt", text)) == text


@pytest.mark.parametrize("kind", ["text", "categorical", "lists"])
def test_the_limit_applies_to_what_a_parquet_file_unpacks_to(monkeypatch, kind):
    monkeypatch.setattr(tables, "MAX_FILE_BYTES", 100_000)
    column = pyarrow.array([["x" * 1000]] * 200 if kind == "lists" else ["x" * 1000] * 200)
    table = pyarrow.table({"a": column.dictionary_encode() if kind == "categorical" else column})
    pyarrow.parquet.write_table(table, "large.parquet")
    pyarrow.parquet.write_table(table[:90], "small.parquet")
    assert len(read_table(Path("small.parquet"))) == 90
    with pytest.raises(UserError, match="unpacks to more than the limit"):
        read_table(Path("large.parquet"))


def test_a_rows_values_keep_their_types():
    row = {"prompt": "Hi", "towns": ["a"], "is_hard": False, "hops": 0, "more": {"n": 1.5}}
    row |= {"code": "007", "flag": "false", "missing": None}
    for file in (write("p.json", json.dumps([row])), write("p.jsonl", json.dumps(row))):
        assert repr(read_prompts(file)[0].data) == repr(row)
    row |= {"day": date(2024, 1, 2), "image": b"\xff"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "p.parquet")
    (episode,) = play(None, Puppet.saying("hello"), dataset="p.parquet", reward=lambda _: 1)
    assert repr(episode.task.data) == repr(row)


def test_prompts_in_every_format():
    prompts = ["Hi, you", '{"id": "007"}']
    rows = [{"id": n, "Prompt": prompt} for n, prompt in enumerate(prompts)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "p.parquet")
    files = [
        Path("p.parquet"),
        write("p.json", json.dumps(rows).encode("utf-16")),
        write("p.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, rows))),
        write("named.csv", saved(["id", "prompt"], enumerate(prompts))),
        write(
            "first.csv",
            saved(["question", "id"], zip(prompts, "12", strict=True), "Title\n", delimiter=";"),
        ),
        write("alone.csv", saved(["question"], zip(prompts), delimiter=";")),
    ]
    assert [[task.prompt for task in read_prompts(file)] for file in files] == [prompts] * len(
        files
    )


def test_a_recipe_reads_numbers_and_paths_as_people_write_them(tmp_path):
    (tmp_path / "sub").mkdir()
    write("sub/mine.py", "")
    write("sub/r.yaml", "\ufefflearning_rate: 4e-5\r\nenv: mine.py:env\r\npass_k_values: 1, 2\r\n")
    recipe = load_recipe(
        "sub/r.yaml", **parse_overrides(["kl_coef=1e-2", "mlflow_experiment=007", "reward=null"])
    )
    assert (recipe.learning_rate, recipe.kl_coef, recipe.pass_k_values) == (4e-5, 0.01, [1, 2])
    assert (recipe.env, recipe.mlflow_experiment) == (f"{tmp_path}/sub/mine.py:env", "007")


def test_a_value_that_the_shell_split_is_told_to_take_quotes():
    with pytest.raises(UserError, match="Put quotes around"):
        parse_overrides(["env={refund:", "2,", "sql:", "1}"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("learning_rat: 1", "r.yaml: Unknown key 'learning_rat'. Did you mean 'learning_rate'"),
        ("group_size: 0", "group_size=0"),
        ("group_size: yes", "not a switch"),
        ("learning_rate: .nan", "finite"),
        ("clip_high_threshold: 0.2", "1.2, not 0.2"),
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("a: &x [1]\nb: *x", "aliases"),
        ("- 1", "key: value"),
        ("format_version: 99\nnew_key: 1", "newer"),
    ],
)
def test_a_bad_recipe_is_named(text, cause):
    with pytest.raises(UserError, match=cause):
        load_recipe(write("r.yaml", text))


@pytest.mark.parametrize(
    "prompts",
    [["What is 2+2?", "Name a fruit", "Fix: a=1; b=2", "Fix: x=1; y=2"], ["Hello, you", "Hi, me"]],
)
def test_separators_in_a_single_column_are_text(prompts):
    file = write("p.csv", "\n".join(["question", *prompts]))
    assert [task.prompt for task in read_prompts(file)] == prompts


def test_a_cell_that_reads_like_a_header_drops_no_row():
    with pytest.raises(UserError, match="line 1 and line 3 could each be the header"):
        read_prompts(write("p.csv", "text,kind\nfirst,chat\nsecond,prompt\nthird,chat\n"))


def test_a_stored_recipe_holds_no_secret():
    recipe = load_recipe({"agent": ["https://me:word@host/a?token=abc", "http://other/b"]})
    assert recipe.plain()["agent"] == ["https://[hidden]@host/a?token=[hidden]", "http://other/b"]


CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi, you"}]
GOLD = {"role": "assistant", "content": "the gold reply"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "p.csv",
            saved(["id", "question", "answer"], [[1, "Hi, you", "a b"], [2, "And, me", "c"]]),
        ),
        ("p.csv", saved(["answer", "question"], [["a b", "Hi, you"], ["c", "And, me"]])),
        ("p.csv", saved(["ticket", "answer"], [["Hi, you", "a b"], ["And, me", "c"]])),
        ("p.txt", "Hi, you\r\n\r\nAnd, me\r\n"),
        ("p.txt", "prompt\nHi, you\nAnd, me"),
        ("p.txt", "id\tprompt\n1\tHi, you\n2\tAnd, me".encode("utf-16")),
    ],
    ids=range(6),
)
def test_the_prompts_are_found(name, content):
    assert [task.prompt for task in read_prompts(write(name, content))] == ["Hi, you", "And, me"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,ticket,answer\n1,Hi there,a\n", "has the columns id, ticket, answer"),
        ("answer\nParis\n", "has the columns answer"),
        ("instruction,input\nSum it,1 2\n", "has the columns instruction, input"),
        ("What is two and two?\nName a fruit\n", "no header"),
    ],
)
def test_a_doubtful_column_of_prompts_is_refused(content, cause):
    with pytest.raises(UserError, match=cause):
        read_prompts(write("p.csv", content))


@pytest.mark.parametrize("row", [{"prompt": CHAT}, {"id": 1, "messages": [*CHAT, GOLD]}])
def test_a_conversation_is_the_opening_without_its_gold_reply(row):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "p.parquet")
    (episode,) = play(None, Puppet.saying("hello"), dataset="p.parquet", reward=lambda _: 1)
    assert episode.messages[:-1] == json.loads(episode.task.prompt) == CHAT


LOOKUP = [
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        ],
    },
    {"role": "tool", "content": "open", "tool_call_id": "1"},
]


def tasks_of(*prompts):
    lines = (json.dumps({"prompt": prompt}) for prompt in prompts)
    return Environment(read_prompts(write("p.jsonl", "\n".join(lines)))).all_tasks


def test_a_tools_result_stays_in_the_prompt_and_the_steps_of_a_request_share_an_id():
    tasks = tasks_of([*CHAT, GOLD], [*CHAT, *LOOKUP], [*CHAT, *LOOKUP, GOLD])
    expected = [CHAT, CHAT + LOOKUP, CHAT + LOOKUP]
    assert [list(task.messages) for task in tasks] == expected
    assert [json.loads(task.prompt) for task in tasks] == expected
    assert len({task.id for task in tasks}) == 1


@pytest.mark.parametrize(
    ("prompt", "messages"),
    [
        ([CHAT], CHAT),
        (CHAT[1], CHAT[1:]),
        (str(CHAT), CHAT),
        ([{"from": "Oslo", "value": 3}], []),
        ({"role": "admin", "content": "x"}, []),
    ],
)
def test_messages_are_told_from_an_agents_own_json(prompt, messages):
    assert list(tasks_of(prompt)[0].messages) == messages


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([CHAT, CHAT[1:]], "holds 2 lists of messages"),
        ([{"from": "human", "value": "Hi"}], "holds messages in another format"),
        ([{"role": "user", "parts": [{"text": "Hi"}]}], "holds messages in another format"),
        (f"[{CHAT[0]}\n {CHAT[1]}]", "looks like a list of messages"),
        (LOOKUP, "has no user's message"),
    ],
)
def test_messages_that_cannot_be_used_are_refused(prompt, cause):
    with pytest.raises(UserError, match=f"row 1: 'prompt' {cause}"):
        tasks_of(prompt)


def test_with_a_validation_file_every_prompt_trains():
    files = {"dataset": write("t.txt", "a\nb\nc"), "validation_dataset": write("v.txt", "d")}
    mixture = Mixture.of_prompts(load_recipe(files, val_every=0))
    assert [[t.prompt for t in mixture.tasks(s)] for s in ("train", "val")] == [list("abc"), ["d"]]


FUNCTION = {"name": "look", "parameters": {}}
CALL = {"name": "look", "arguments": "{}"}
CONVERSATION = {
    "messages": [
        *CHAT,
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"type": "function", "function": CALL}],
        },
        {"role": "tool", "content": "é"},
        GOLD,
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
}
OLDER = {
    "messages": [
        *CHAT,
        {"role": "assistant", "function_call": CALL},
        {"role": "function", "content": "é"},
        GOLD,
    ],
    "functions": [FUNCTION],
}


@pytest.mark.parametrize(
    "content",
    [
        json.dumps([CONVERSATION], indent=1),
        json.dumps(CONVERSATION, indent=1, ensure_ascii=False).encode("cp1252"),
        json.dumps({key: json.dumps(value) for key, value in CONVERSATION.items()}),
        json.dumps(OLDER),
    ],
    ids=range(4),
)
def test_a_warm_start_file_reads_the_same_however_it_was_saved(content):
    clean = read_conversations(write("clean.jsonl", json.dumps(CONVERSATION) + "\n"), [])
    assert read_conversations(write("other.json", content), []) == clean


def test_a_reply_of_weight_0_is_context_only():
    messages = [*CHAT, {"role": "assistant", "content": "rude", "weight": 0}, CHAT[1], GOLD]
    model = SimpleNamespace(chat=Puppet.saying("").chat, window=1000)
    ((sample,),) = tokenize(
        model, read_conversations(write("w.jsonl", json.dumps({"messages": messages})), [])
    )
    assert (model.chat.decode(sample.ids), "rude" in model.chat.decode(sample.prompt_ids)) == (
        "the gold reply",
        True,
    )


def test_a_stray_byte_does_not_garble_a_file_in_utf8(tmp_path):
    (path := tmp_path / "mixed.txt").write_bytes("Müller, Peña, Zoë\n".encode() + b"caf\xe9\n")
    with pytest.raises(UserError, match="line 2: not text"):
        read_text(path)
