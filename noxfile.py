"""The project's checks. `nox` runs them all, and `nox -s tests` one."""

import shutil
from pathlib import Path

import nox

nox.options.default_venv_backend = "venv"
TORCH = "torch==2.13.0"  # the release that the figures and pinned orders were recorded with
FRAMEWORKS = "accelerate,datasets,lightning,transformers"


@nox.session
def tests(session):
    """Everything but the frameworks. It downloads no model."""
    session.install(TORCH, "-e", ".[test]")
    session.run("pytest", *session.posargs)


@nox.session
def frameworks(session):
    """Lightning, Accelerate, transformers and datasets. It downloads one small model."""
    session.install(TORCH, "-e", f".[test,{FRAMEWORKS}]")
    session.run("pytest", "tests/integrations", *session.posargs)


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
    session.install(*nox.project.load_toml()["project"]["optional-dependencies"]["docs"])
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
