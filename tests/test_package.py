import ast
import graphlib
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from tests.helpers import ROOT, assert_valid_mrc

TRAINING_DEPENDENCIES = {"torch", "scipy", "matplotlib", "safetensors", "skimage"}


def find_modules(directory):
    """Return each module's path, keyed by the parts of its name. A package's own module ends in `__init__`."""
    return {("jvs", *path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / directory).rglob("*.py")}


def iterate_imports(path):
    """Yield the qualified name of everything that a file imports, including imports inside functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_in_package(name, package):
    return f"{name}.".startswith(f"{package}.")


@pytest.mark.parametrize(
    "directory, forbidden, exceptions",
    [
        ("runtime", {"jvs.train", "jvs.export", *TRAINING_DEPENDENCIES}, {"jvs.runtime.backends.torch": "torch"}),
        (
            "train",
            {"jvs.export", "jvs.train.cli"},
            {"jvs.train.cli.train": "jvs.export", "jvs.train.__main__": "jvs.train.cli"},
        ),
        ("export", {"jvs.train.cli", "jvs.train.__main__"}, {}),
    ],
)
def test_imports_follow_layer_order(directory, forbidden, exceptions):
    """The layers are train.cli.train -> export -> the rest of train -> runtime."""
    for parts, path in find_modules(directory).items():
        allowed = {package for importer, package in exceptions.items() if is_in_package(".".join(parts), importer)}
        for package in forbidden - allowed:
            assert not [name for name in iterate_imports(path) if is_in_package(name, package)], path


def test_only_napari_plugin_imports_napari_or_qt():
    plugin = "jvs.runtime.napari"
    for parts, path in (find_modules("runtime") | find_modules("train") | find_modules("export")).items():
        if not is_in_package(".".join(parts), plugin):
            for name in iterate_imports(path):
                assert not any(is_in_package(name, package) for package in (plugin, "napari", "qtpy")), path


@pytest.mark.parametrize("directory", ["runtime", "train", "export"])
def test_sibling_modules_and_packages_have_no_import_cycle(directory):
    modules, dependencies = find_modules(directory), defaultdict(set)
    for source, path in modules.items():
        for name in iterate_imports(path):
            parts = tuple(name.split("."))
            candidates = (parts, (*parts, "__init__"), parts[:-1], (*parts[:-1], "__init__"))
            target = next((candidate for candidate in candidates if candidate in modules), source)
            if target != source:
                depth = next(index for index, (left, right) in enumerate(zip(source, target), 1) if left != right)
                dependencies[".".join(source[:depth])].add(".".join(target[:depth]))
    assert dependencies
    graphlib.TopologicalSorter(dependencies).prepare()  # raises CycleError, which lists the cycle


def run_python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


def test_cli_modules_import_no_numerical_library():
    modules = run_python(
        "import sys, jvs.runtime.cli, jvs.export.cli, jvs.export.diagnostics.cli, jvs.train.cli.train; "
        "print(*sys.modules)"
    ).stdout.split()
    assert "click" in modules and not {"numpy", "onnx", "openvino", *TRAINING_DEPENDENCIES} & set(modules)


def test_model_load_does_not_import_onnx_and_allows_later_import():
    load = "import sys, jvs.runtime; jvs.runtime.Model.load(device='cpu'); "
    load += "assert not {'onnx', 'torch'} & set(sys.modules); "
    check = "import onnx; from jvs.runtime.models.file import *; "
    check += "onnx.checker.check_model(ModelFile.read(BUNDLED_DENOISING_MODEL).serialise(fp32=True))"
    assert run_python(load + check).returncode == 0


@pytest.mark.parametrize(
    "module, arguments, extra",
    [
        ("train.cli.train", "tomogram a.mrc -o run", "train"),
        ("train.cli.simulate", "tomogram -o s", "train"),
        ("export.cli", "onnx run -o m.onnx", "train"),
        ("runtime.cli", "a.mrc --scheduler tcp://127.0.0.1:1", "cluster"),
    ],
)
def test_command_without_extra_names_it_in_one_line(module, arguments, extra):
    block_imports = f"import sys; sys.modules.update(dict.fromkeys({[*TRAINING_DEPENDENCIES, 'distributed']}))"
    process = run_python(f"{block_imports}; from jvs.{module} import main; main()", *arguments.split())
    assert process.returncode == 1
    assert f"'.[{extra}]'" in process.stderr.splitlines()[-1] and "Traceback" not in process.stderr


def test_readme_demo_writes_result_and_preview():
    """.ci/run tests the `pip install` step itself, in a new environment."""
    (commands,) = re.findall(r"^pip install \. && (.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    subprocess.run(["sh", "-c", f'PATH="$0:$PATH"; {commands}', Path(sys.executable).parent], check=True)
    assert_valid_mrc("demo/sample_denoised.mrc")
    assert Path("demo/sample_denoised.mrc.png").exists()
