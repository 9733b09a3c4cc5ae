"""`make installs`: builds the sdist and the wheel, and trains with each way to install, outside the checkout.

It works on a new repository of the files that git does not ignore, so it sees changes that are not committed.
Each way gets a new environment. The first installs the dependencies that swarm declares, and passes them on to the
next, since unpacking torch takes longer than all the rest.
"""

import re
import shutil
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from csrc import toolchain
from tests.install.smoke import output_of, require

ROOT = Path(__file__).resolve().parents[2]
SETTINGS = {"SWARM_NATIVE": "require", "SWARM_CUDA": "require"}
LIBRARIES = {
    "manylinux_2_17_x86_64": ["libswarm.so", "topk.ptx"],
    "manylinux_2_17_aarch64": ["libswarm.so", "topk.ptx"],
    "macosx_11_0_arm64": ["libswarm.dylib"],
    "win_amd64": ["libswarm.dll", "topk.ptx"],
}
PINNED = ("--quiet", "--constraint", ROOT / "constraints.txt")
NEEDED = {"swarm/py.typed", "swarm/monitor/page/index.html", "swarm/monitor/page/uplot/uPlot.iife.min.js"}
SDIST_OWN = r"PKG-INFO|setup\.cfg|swarm_train\.egg-info/.*"


def tracked_files() -> set[str]:
    listed = output_of("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    return {name for name in listed.split("\0") if (ROOT / name).is_file()}


def copy_checkout(to: Path) -> set[str]:
    for name in (names := tracked_files()):
        (to / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, to / name)
    git = "git", "-c", "user.name=swarm", "-c", "user.email=swarm@example.invalid", "-c", "commit.gpgsign=false"
    for command in (["init"], ["add", "--all"], ["commit", "--no-verify", "--message=Check the installs"]):
        output_of(*git, *command, cwd=to)
    return names


def new_environment(folder: Path, packages: Path | None = None) -> Path:
    """Returns its Python. It takes over the folder of `packages`, which has pip."""
    output_of(sys.executable, "-m", "venv", *["--without-pip"] * bool(packages), folder, cwd=folder.parent)
    python = folder / ("Scripts" if sys.platform == "win32" else "bin") / "python"
    if packages:
        (own := packages_of(python)).rmdir()
        packages.rename(own)
    return python


def packages_of(python: Path) -> Path:
    asked = "import sysconfig; print(sysconfig.get_path('platlib'))"
    return Path(output_of(python, "-c", asked, cwd=python.parent).strip())


def build(source: Path, work: Path) -> tuple[Path, Path]:
    """`build` makes the wheel from the sdist, each in an environment with the build requirements alone."""
    python = new_environment(work / "builder")
    output_of(python, "-m", "pip", "install", *PINNED, "build", cwd=work)
    output_of(python, "-m", "build", "--outdir", work / "dist", source, cwd=work, **SETTINGS)
    (sdist,), (wheel,) = (work.glob(f"dist/swarm_train-*{ending}") for ending in (".tar.gz", ".whl"))
    return sdist, wheel


def check_wheel(wheel: Path, sources: set[str], platform: str | None) -> None:
    require("-py3-none-" in wheel.name and "-any" not in wheel.name, f"{wheel.name} is not for one system's Pythons")
    with zipfile.ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if not re.match(r"swarm_train-[^/]*\.dist-info/", name)}
    built = {f"swarm/codec/{name}" for name in ("_declarations.py", *LIBRARIES[platform])}
    wanted = {name for name in sources if name.startswith("swarm/")} | NEEDED | built
    require(found == wanted, f"{wheel.name} lacks {sorted(wanted - found)} and has stray {sorted(found - wanted)}")


def check_sdist(sdist: Path, sources: set[str]) -> None:
    with tarfile.open(sdist) as archive:
        found = {member.name.partition("/")[2] for member in archive if member.isfile()}
    wanted = {name for name in sources if name.startswith(("swarm/", "csrc/"))} | NEEDED
    missing, stray = sorted(wanted - found), sorted(n for n in found - sources if not re.fullmatch(SDIST_OWN, n))
    require(not missing and not stray, f"{sdist.name} lacks {missing} and has stray {stray}")


def install_and_train(python: Path, requirement: str | Path, codec: str, settings: dict[str, str]) -> str:
    """Leaves the environment with the dependencies alone."""
    pip, cwd = (python, "-m", "pip"), python.parent
    output_of(*pip, "install", *PINNED, "--no-compile", requirement, cwd=cwd, **settings)
    result = output_of(python, ROOT / "tests/install/smoke.py", codec, cwd=cwd, OMP_NUM_THREADS="1")
    output_of(*pip, "uninstall", "--yes", "swarm-train", cwd=cwd)
    left = [path.name for path in packages_of(python).glob("swarm*")]
    require(not left, f"uninstalling leaves {left}")
    return result.strip()


def main(work: Path) -> None:
    sources = copy_checkout(work / "source")
    sdist, wheel = build(work / "source", work)
    check_sdist(sdist, sources)
    check_wheel(wheel, sources, toolchain.own_platform())
    print(f"built {sdist.name} and {wheel.name}", flush=True)
    no_compiler = {"PATH": str(work / "nothing"), "CC": ""}
    ways = [
        ("the wheel", wheel, "c", no_compiler),
        ("the sdist", sdist, "c", SETTINGS),
        ("a git URL", f"git+{(work / 'source').as_uri()}", "c", SETTINGS),
        ("a clone, with no compiler on PATH", work / "source", "c", no_compiler),
        ("a clone, without the C codec", work / "source", "numpy", {"SWARM_NATIVE": "skip", "SWARM_CUDA": "skip"}),
    ]
    packages = None
    for number, (name, *way) in enumerate(ways):
        python = new_environment(work / f"environment-{number}", packages)
        print(f"{name}: {install_and_train(python, *way)}", flush=True)
        packages = packages_of(python)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="swarm-installs-", ignore_cleanup_errors=True) as made:
        main(Path(made).resolve())
