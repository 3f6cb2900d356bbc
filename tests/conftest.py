import gc
import os

# Before any client is imported: nothing but Hugging Face model downloads may leave this machine.
os.environ |= {
    "MODELSCOPE_ENDPOINT": "http://127.0.0.1:9",
    "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
    "TPU_SKIP_MDS_QUERY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",  # only the `xet` fixture turns it on
    "LOCAL_KERNELS": "kernels-community/quantization-bitsandbytes=/nowhere",  # or importing bitsandbytes fetches it
    "CUDA_VISIBLE_DEVICES": "",
}
for name in ("USE_HF", "NO_COLOR", "FORCE_COLOR"):
    os.environ.pop(name, None)

from dataclasses import dataclass  # noqa: E402
from pathlib import Path  # noqa: E402

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

import engine_runs  # noqa: E402
import loopback  # noqa: E402
import tiny  # noqa: E402
from ftswift_cli.main import main  # noqa: E402

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


# They start first, so that neither worker is left alone with one at the end.
LONGEST_FILES = (
    "engines",
    "real_models",
    "installed",
    "xla",
    "resume",
    "launcher",
    "sharded",
    "ranks",
    "pushing",
    "triton",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    order = {f"test_{name}": place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: order.get(item.path.stem, len(order)))


def pytest_collection_finish():
    # Each Trainer run starts with a full collection, which would walk all of torch's objects again.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def data_cache(tmp_path_factory):
    """Never the user's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FTSWIFT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@dataclass
class Finished:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs `ftswift ...` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*words, code=0):
        capsys.readouterr()
        finished = Finished(main([str(word) for word in words]), *capsys.readouterr())
        assert finished.code == code, finished.err
        return finished

    return run


@dataclass
class Hubs:
    hf: loopback.HuggingFace
    ms: loopback.ModelScope
    home: Path


@pytest.fixture
def hubs(tmp_path_factory, monkeypatch):
    """Both hubs on loopback, with this process and its children pointed at them, logged in, and with empty caches."""
    home = tmp_path_factory.mktemp("home")
    with loopback.serving(loopback.HuggingFace) as hf, loopback.serving(loopback.ModelScope) as ms:
        environment = {
            **{"HF_ENDPOINT": hf.url, "HF_TOKEN": hf.token},
            **{"HF_HOME": home / "hf", "HF_HUB_CACHE": home / "hf/hub"},
            **{"MODELSCOPE_ENDPOINT": ms.url, "MODELSCOPE_API_TOKEN": ms.token},
            **{"MODELSCOPE_CACHE": home / "ms", "MODELSCOPE_HOME": home / "ms-home"},
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        yield Hubs(hf, ms, home)


@pytest.fixture
def xet_on(monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_XET")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)


@pytest.fixture
def xet(hubs, xet_on, monkeypatch):
    """Puts a Hugging Face that takes large files only over Xet in place of the one in `hubs`."""
    with loopback.serving(loopback.HuggingFaceWithXet) as hubs.hf:
        monkeypatch.setenv("HF_ENDPOINT", hubs.hf.url)
        monkeypatch.setenv("HF_XET_DATA_DEFAULT_CAS_ENDPOINT", hubs.hf.url)
        monkeypatch.setenv("HF_XET_CACHE", str(hubs.home / "hf/xet"))
        monkeypatch.setenv("HF_XET_CLIENT_RETRY_BASE_DELAY", "10ms")
        yield hubs.hf


@pytest.fixture(params=["hf", "ms"])
def hub(request, hubs):
    """Each hub in turn. A test can also ask for "xet", by indirect parametrization."""
    return request.getfixturevalue("xet") if request.param == "xet" else getattr(hubs, request.param)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def unloadable_model(tmp_path_factory):
    """For refusals that need only its config, which says whether it is a classifier."""
    folder = tiny.save(tmp_path_factory.mktemp("unloadable"), "llama")
    (folder / "model.safetensors").write_text("damaged")
    return folder


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "colours.jsonl", tiny.colour_rows())


@pytest.fixture(scope="session")
def one_process(tmp_path_factory):
    """The inputs of `engine_runs`, and for each tuner its run in one process on the plain path."""
    inputs = engine_runs.write_inputs(tmp_path_factory.mktemp("one-process"))
    for tuner in engine_runs.TUNERS:
        engine_runs.sft(engine_runs.flags(inputs, inputs / tuner, tuner, 1, "--fast_path", "false"))
    return inputs


@pytest.fixture
def sft(cli, model_folder, dataset):
    """`ftswift sft` on the tiny model into `out`; later flags override these."""

    def run(*flags, code=0, data=dataset):
        return cli("sft", "--model", model_folder, "--dataset", data, "--output_dir", "out", *flags, code=code)

    return run
