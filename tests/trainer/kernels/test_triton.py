import re
from pathlib import Path

import pytest
import torch
from kernel_checks import network_errors, training_errors
from scipy.sparse import csr_array
from support import HELD, TESTS, awkward_matrix, needs_gpu, needs_interpreter, pass_interpreted, trainer_of

from dgl_dgcnhn.trainer.kernels.interface import ItemBlock, UserBlock

triton = pytest.importorskip("triton")


@needs_interpreter
def test_the_kernels_under_the_interpreter(tmp_path):
    pass_interpreted(TESTS / "trainer/kernels/triton_interpreted.py", tmp_path)


def test_the_kernels_compile_for_a_gpu_and_the_spmm_has_no_atomics(monkeypatch):
    """The interpreter takes code that the compiler refuses. Compiling for an H100 needs no GPU."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import JITFunction, mangle_type

    from dgl_dgcnhn.trainer.kernels import choice, cuda, fused

    assembly = {}

    def compile_instead(kernel, *arguments, grid, warmup, **constants):
        options = {name: constants.pop(name) for name in cuda.tiles.OPTIONS}
        signature = {name: mangle_type(value) for name, value in zip(kernel.arg_names, arguments, strict=False)}
        constants |= {name: None for name, value in zip(kernel.arg_names, arguments, strict=False) if value is None}
        source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
        assembly[f"{kernel.__module__}.{kernel.__name__}{constants.get('STAGE', '')}"] = triton.compile(
            source, target=GPUTarget("cuda", 90, 32), options=options
        ).asm["ptx"]

    monkeypatch.setattr(JITFunction, "run", compile_instead)
    monkeypatch.setattr(fused, "kernels_for", lambda device: cuda)
    for settings in ({"runtime.precision": "bfloat16"}, HELD, {"model.mixing": "average", "model.dim": 7}):
        trainer = trainer_of(awkward_matrix(), {"model.layers": 1, "train.batch_size": 8} | settings)
        with monkeypatch.context() as patch:  # after the sampler is made, since the step needs real draws
            patch.setattr(choice, "kernels_for", lambda device: cuda)
            trainer.step(0)
    network_errors({"layers": 1}, in_halves=True)
    trainer.sampler.kernels = cuda
    trainer.sampler.draw(torch.tensor(0))
    block = ItemBlock(torch.zeros(1, dtype=torch.int32), torch.ones(1, 64), 1, one := csr_array([[1.0]]), torch.ones(1))
    cuda.merge_best(
        UserBlock(torch.ones(1, 64), one, one), block, torch.zeros(1, 20, dtype=torch.int32), torch.ones(1, 20)
    )
    sources = {file.stem: file.read_text() for file in Path(cuda.__file__).parent.glob("*.py")}
    jitted = {(file, name) for file, text in sources.items() for name in re.findall(r"jit.*\ndef (\w+)", text)}
    inlined = {(file, name) for file, name in jitted if re.search(rf"(?<!def )\b{name}\(", "".join(sources.values()))}
    compiled = {re.sub(r"\d+$", "", name) for name in assembly}
    assert compiled == {f"{cuda.__name__}.{file}.{name}" for file, name in jitted - inlined}
    assert all(re.search(r"\b(st|atom|red)[\w.]*\.global", ptx) for ptx in assembly.values())  # each one writes
    assert (
        sum(name[-1].isdigit() for name in assembly) == 6
    )  # the two kernels that sum over columns: whole, and in each half
    with_atomics = {name for name, ptx in assembly.items() if re.search(r"\b(atom|red)\.", ptx)}
    assert with_atomics == {f"{cuda.__name__}.pairs.{name}" for name in ("_gradients", "_draws")}


@needs_gpu
def test_an_eager_step_equals_dense_adam():
    loss_error, weight_error = training_errors({"runtime.cuda_graph": False}, "cuda")
    assert loss_error < 1e-5 and weight_error < 1e-4


@needs_gpu
def test_a_replayed_step_never_waits_for_the_device():
    trainer = trainer_of(awkward_matrix(), {"train.batch_size": 512}, "cuda")
    for step in range(5):
        trainer.step(step)
    trainer.take_loss()
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.step(5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.take_loss() > 0
