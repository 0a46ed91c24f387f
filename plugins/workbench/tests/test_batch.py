import json
import unicodedata
from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest

import etx
from etx_plugin_workbench.batch import config, files, paths

FACTORY = """
import torch
from parts.layers import WIDTH

def model():
    layer = torch.nn.Linear(WIDTH, WIDTH, bias=False)
    layer.weight.data.fill_(float(open("gain" + ".txt").read()))
    return layer, (torch.ones(1, WIDTH),)
"""


def write(path, text, **settings):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, **settings)


def test_a_file_as_people_save_it_and_a_second_run(toy, cli):
    write("mes modèles/the factory.py", FACTORY)
    write("mes modèles/parts/layers.py", "WIDTH = 4")
    write("mes modèles/gain.txt", "2")
    text = """output = "sortie é"
        [models."réseau 1"]
        model = '.\\the factory.py:model'
        recipes = ["toy/cpu", "toy/absent"]
        """
    write("mes modèles/etx.toml", text, encoding="utf-8-sig", newline="\r\n")
    program = Path("mes modèles/sortie é/réseau 1/toy-cpu.pte")

    def run():
        outcome = cli("batch", "mes modèles/etx.toml", "--json")
        assert outcome.code == 4
        return [job["action"] for job in json.loads(outcome.out)["jobs"]]

    assert run() == ["exported", "failed"]
    first, written = program.read_bytes(), program.stat().st_mtime_ns
    assert run() == ["unchanged", "failed"]
    assert program.stat().st_mtime_ns == written
    write("mes modèles/gain.txt", "3")  # Which only running the factory shows to be an input.
    assert run() == ["exported", "failed"]
    assert program.read_bytes() != first


def test_side_files_are_saved_and_a_lost_one_is_made_again(toy, cli):
    write("etx.toml", 'recipes = "toy/cpu"\nmodels.a.model = "models.py:labelled"')
    labels = Path("programs/a/toy-cpu.pte.files/labels.txt")
    assert [cli("batch", "--json").json["exported"] for _ in range(2)] == [1, 0]
    labels.unlink()
    assert (cli("batch", "--json").json["exported"], labels.read_text()) == (1, "cat")


def test_calibrate_example_is_the_word_unless_a_path_has_that_name(toy, cli):
    def read(text):
        write("etx.toml", f'recipes = "toy/cpu"\nmodels.a = {{ model = "demo:digits", calibrate = "{text}" }}')
        (job,) = config.read(Path("etx.toml")).jobs
        etx.Draft(job.arguments)
        return job.arguments[3:], files.needed(job, Path.cwd())

    assert read("example") == (["--calibrate", "example"], [])
    write("example/1.npz", "")
    assert read("example") == read("./example") == (["--calibrate", "./example"], ["example/1.npz"])


def test_metrics_and_their_budgets_are_checked_and_their_files_are_needed(toy, cli):
    write("my metrics/m.py", "def margin(outputs): return 0")
    settings = """recipes = "toy/cpu"
        metrics = 'my metrics\\m.py:margin'
        models.a = { model = "demo:digits", max_drop = { accuracy = 0.01, margin = 2 } }"""
    write("etx.toml", settings)
    (job,) = config.read(Path("etx.toml")).jobs
    assert job.arguments[3:] == [
        *("--metric", "my metrics/m.py:margin", "--max-drop", "accuracy=0.01", "--max-drop", "margin=2.0")
    ]
    assert files.needed(job, Path.cwd()) == ["my metrics/m.py"]
    for old, new, words in (
        ("accuracy", "acuracy", "models.a.max_drop: There is no metric named acuracy"),
        ("m.py", "n.py", "metrics: .*n.py does not exist"),
        ("{ accuracy = 0.01, margin = 2 }", "0.01", "models.a.max_drop: should be a table, as in"),
    ):
        write("etx.toml", settings.replace(old, new))
        with pytest.raises(etx.UsageError, match=words):
            config.read(Path("etx.toml"))


@pytest.mark.slow
def test_a_metrics_budget_costs_one_job_and_compare_shows_the_metric(toy, cli):
    write("m.py", "calls = iter(range(9999))\ndef drifts(outputs): return next(calls)")
    write("etx.toml", """recipes = "toy/cpu"
        models.a = { model = "demo:digits", max_drop = { accuracy = 0.02 } }
        models.b = { model = "demo:digits", max_drop = { "m.py:drifts" = 0.5 } }""")  # fmt: skip
    outcome = cli("batch", "--json")
    kept, missed = json.loads(outcome.out)["jobs"]
    assert (outcome.code, kept["metrics"]["accuracy"]["program"], missed["code"]) == (3, 0.99, "over-budget")
    assert not Path("programs/b").exists()
    assert "0.99 (float 0.99)" in cli("compare", "demo:digits", "-r", "toy/cpu", "--metric", "accuracy").out


@pytest.mark.slow
def test_a_crash_or_a_missed_budget_costs_one_job(toy, cli):
    text = """recipes = "toy/cpu"
        models.a.model = "models.py:crashes"
        models.b = {model = "models.py:sine", max_size = 100}
        models.c.model = "models.py:sine"
        """
    write("etx.toml", text)
    outcome = cli("batch", "--json")
    assert outcome.code == 1
    assert [job.get("exit_code") for job in json.loads(outcome.out)["jobs"]] == [1, 3, None]
    assert [str(path) for path in Path().rglob("*.pte")] == ["programs/c/toy-cpu.pte"]
    Path("programs/c/toy-cpu.pte").write_text("damaged")
    assert json.loads(cli("batch", "--json").out)["exported"] == 1


def test_what_is_sent_to_a_cluster(toy, tmp_path):
    write(tmp_path / "a/f.py", "from parts import layers\nWEIGHTS = 'w.pt'")
    for name in ("a/parts/layers.py", "a/w.pt", "a/secret.txt", "a/unused.py", "données/1.npz", "extra.bin"):
        write(tmp_path / name, "")
    data = unicodedata.normalize("NFD", "données")
    text = (
        f'recipes = ["toy/cpu"]\n[models.m]\nmodel = "../a/f.py:f"\neval = "../{data}"\nfiles = "{tmp_path}/extra.bin"'
    )
    write(tmp_path / "b/etx.toml", text, encoding="utf-16")
    batch = config.read(tmp_path / "b/etx.toml")
    expected = ["../a/f.py", "../a/parts/layers.py", "../a/w.pt", "../données/1.npz", "../extra.bin"]
    assert files.needed(batch.jobs[0], batch.folder) == expected


MODEL = '[models.m]\nmodel = "demo:digits"\n'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f'recipes = ["toy/cpu"]\n{MODEL}calibrat = "x"', ["models.m.calibrat", "Did you mean calibrate?"]),
        (f'recipes = ["toy/cpu"]\n{MODEL}eval = "x.npz"\nmax_size = "big"', ["models.m.eval", "models.m.max_size"]),
        (f'recipes = ["toy/cpu", "toy/cpuu"]\n{MODEL}', ["recipes[1]", "Did you mean toy/cpu?"]),
        (MODEL + 'recipes = [{name = "toy/cpu", options = {cores = "x"}}]', ["models.m.recipes[0].options", "cores"]),
        (f'recipes = ["toy/cpu", "toy/c*"]\n{MODEL}', ["recipes[1]", "label"]),
        (f'recipes = ["toy/cpu"]\n{MODEL}dynamic = "x:0"', ["models.m.dynamic"]),
        (f'recipes = ["toy/cpu"]\nmin_agreement = 98\n{MODEL}', ["min_agreement"]),
        ('recipes = ["toy/cpu"]\n[models."../m"]\nmodel = "demo:digits"', ["models.../m", "name of a file"]),
        (MODEL, ["models.m.recipes"]),
        ('[[models]]\nmodel = "demo:digits"', ["[models.NAME]"]),
        ('output = "C:\\Users"', ["line 1", "single quotes"]),
    ],
)
def test_errors_name_the_key(toy, cli, text, words):
    write("etx.toml", text)
    cli("batch").assert_error(2, *words)
    assert not Path("programs").exists()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a = " + "[" * 50_000 + "]" * 50_000, "32 levels"),
        ("a = " + "{a = " * 40 + "1" + "}" * 40, "32 levels"),
        ("a." * 200_000 + "a = 1", "32 levels"),
        ("[" + "'a' . " * 200_000 + "a]", "32 levels"),
        ("# " + "x" * 10_000_000, "10,000,000 bytes"),
        (f'recipes = "toy/cpu"\n{MODEL}input = "100000x100000x100"', "models.m.input"),
        (f'recipes = "toy/cpu"\n{MODEL}dynamic = "x:0=1..100000000"', "models.m.dynamic"),
    ],
    ids=["arrays", "tables", "dotted key", "dotted header", "long line", "input", "dynamic"],
)
def test_limits(toy, cli, text, words):
    write("etx.toml", text)
    outcome = cli("batch", "--json")
    outcome.assert_error(2, "over the limit of", words)
    assert json.loads(outcome.out)["error"]["code"] == "over-limit"


def test_linked_subfolders_are_sent_once(toy, tmp_path):
    for name in ("data/1.npy", "data/.store/2.npy", "elsewhere/3.npy", "unrelated.npy"):
        write(tmp_path / name, "")
    for name, target in {"shown": ".store", "far": "../elsewhere", "loop": ".", "up": ".."}.items():
        (tmp_path / "data" / name).symlink_to(target)
    write(tmp_path / "etx.toml", f'recipes = "toy/cpu"\n{MODEL}eval = "data"')
    batch = config.read(tmp_path / "etx.toml")
    assert files.needed(batch.jobs[0], batch.folder) == ["data/1.npy", "data/far/3.npy", "data/shown/2.npy"]


@pytest.mark.parametrize(
    ("path", "sent"),
    [
        (r"src\kws.py", "src/kws.py"),
        (r"c:\fleet\a\data\1.npz", "data/1.npz"),
        (r"C:\fleet\common\w.pt", "../common/w.pt"),
        (r"D:\data\1.npz", "D:/data/1.npz"),
    ],
)
def test_a_path_from_windows_has_no_backslash(path, sent):
    assert paths.relative(path, PureWindowsPath(r"C:\fleet\a")) == sent


def test_a_backslash_is_a_separator_only_on_windows():
    assert paths.portable(r".\src\kws.py", PureWindowsPath("C:/fleet")) == "./src/kws.py"
    assert paths.relative(r"odd\name.npz", PurePosixPath("/fleet")) == r"odd\name.npz"
