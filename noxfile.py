"""The project's checks. `nox` runs them all, and `nox -s tests` one."""

import shutil
from pathlib import Path

import nox

nox.options.default_venv_backend = "venv"
TORCH = "torch==2.13.0"  # the release that the figures and pinned orders were recorded with
FRAMEWORKS = "accelerate,datasets,lightning,transformers"
EXTRAS = nox.project.load_toml()["project"]["optional-dependencies"]


def pytest(session, *args):
    # The workers must collect the tests in one order, and each should keep to one core.
    env = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
    parallel = ("--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal")
    session.run("pytest", *parallel, *args, *session.posargs, env=env)


@nox.session
def tests(session):
    """Everything that needs neither a framework nor many processes. It downloads no model."""
    # s3fs pins fsspec exactly, so it is in no extra: beside datasets, pip would search for long.
    session.install(TORCH, "s3fs>=2026.9", "-e", ".[test]")
    pytest(session, "-m", "not processes")


@nox.session
def processes(session):
    """The tests that start several ranks or workers, or kill a job."""
    session.install(TORCH, "-e", ".[test]")
    pytest(session, "-m", "processes")


@nox.session
def frameworks(session):
    """The newest Lightning, Accelerate, transformers and others. It downloads small models."""
    peers = "peft", "pytorch-lightning", "sentence-transformers>=6.3", "trl>=1.20"
    session.install(TORCH, *peers, "-e", f".[test,{FRAMEWORKS}]")
    # Once DeepSpeed is installed, Accelerate imports it in every process, which is slow.
    pytest(session, "tests/integrations")
    session.install("setuptools", "wheel")
    session.install("--no-build-isolation", "deepspeed~=0.20.4")
    pytest(session, "tests/integrations", "-k", "deepspeed")


@nox.session
def oldest(session):
    """The oldest frameworks that pyproject.toml allows. It downloads small models."""
    required = {each for name in FRAMEWORKS.split(",") for each in EXTRAS[name]}
    floors = {each.split(",")[0].replace(">=", "==") for each in required}
    twin = next(f"pytorch-{each}" for each in floors if each.startswith("lightning"))
    session.install(TORCH, *sorted(floors), twin, "-e", ".[test]")
    # These use TRL, sentence-transformers, or the models' newest settings.
    newest_only = "models", "packed_attention", "recipes", "sentence_transformers", "trl", "unpad*"
    ignored = (f"--ignore-glob=tests/integrations/test_{name}.py" for name in newest_only)
    pytest(session, "tests/integrations", *ignored)


@nox.session
def lint(session):
    session.install("ruff~=0.17.8", "import-linter~=2.18")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports")


@nox.session
def types(session):
    session.install(TORCH, "mypy~=2.5.0", "types-tqdm", "-e", f".[plot,{FRAMEWORKS}]")
    session.run("mypy")


@nox.session
def docs(session):
    session.install(*EXTRAS["docs"])
    session.run("mkdocs", "build", "--strict")


@nox.session
def package(session):
    """Install from a wheel and from a git URL, and use each outside the checkout."""
    root, scratch = Path.cwd(), Path(session.create_tmp()).resolve()
    shutil.rmtree(scratch / "dist", ignore_errors=True)
    session.install(TORCH, "build")
    session.run("python", "-m", "build", "--outdir", scratch / "dist", silent=True)
    session.chdir(scratch)
    Path("lengths.txt").write_text("\n".join(map(str, range(1, 200))))
    is_typed = (
        "from importlib.resources import files; assert (files('omniloader') / 'py.typed').is_file()"
    )
    for source in (str(next(scratch.glob("dist/*.whl"))), f"git+{root.as_uri()}"):
        session.install(source)
        session.run("python", "-c", is_typed)
        session.run("omniloader", "tune", "lengths.txt", silent=True)
        session.run("python", "-m", "pip", "uninstall", "-qy", "omniloader", silent=True)
