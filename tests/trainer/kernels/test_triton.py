import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from kernel_checks import network_errors, training_errors
from scipy.sparse import csr_array
from support import HELD, TESTS, awkward_matrix, execute, needs_gpu, needs_interpreter, pass_interpreted, trainer_of

from dgl_dgcnhn.trainer.kernels.interface import ItemBlock, UserBlock

triton = pytest.importorskip("triton")


@needs_interpreter
def test_the_kernels_under_the_interpreter(tmp_path):
    pass_interpreted(TESTS / "trainer/kernels/triton_interpreted.py", tmp_path)


class NoGpu:
    """As Triton's driver, it lets a launch compile for that architecture, with the hints that its arguments give."""

    architecture = 80

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", self.architecture, 32)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Each kernel that some steps and a ranking launch. The interpreter takes code that the compiler refuses."""
    from triton.runtime.jit import JITFunction

    from dgl_dgcnhn.trainer.kernels import choice, cuda, fused

    found = {}
    run = JITFunction.run
    binary = tmp_path_factory.mktemp("cubin") / "kernel"

    def dump(option):
        return execute([triton.knobs.nvidia.cuobjdump.path, option, binary]).stdout

    def compile_only(kernel, *arguments, grid, warmup, **constants):
        built = run(kernel, *arguments, grid=grid, warmup=True, **constants)
        if built.hash not in found:
            binary.write_bytes(built.asm["cubin"])
            name = f"{kernel.__module__.rpartition('.')[2]}.{kernel.__name__}"
            spilled = int(re.search(r"STACK:(\d+)", dump("-res-usage"))[1])
            found[built.hash] = SimpleNamespace(name=name, constants=constants, ptx=built.asm["ptx"], spilled=spilled)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.runtime.driver, "_active", driver := NoGpu())
        patch.setattr(JITFunction, "run", compile_only)
        patch.setattr(fused, "kernels_for", lambda device: cuda)
        narrow = HELD | {"runtime.precision": "bfloat16", "model.dim": 50}
        for driver.architecture, settings in ((80, {}), (90, narrow), (90, {"model.mixing": "average"})):
            trainer = trainer_of(awkward_matrix(), {"model.layers": 1, "train.positives": 3} | settings)
            with pytest.MonkeyPatch.context() as step:  # after the sampler is made, since the step needs real draws
                step.setattr(choice, "kernels_for", lambda device: cuda)
                trainer.step(0)
        network_errors({"layers": 1}, in_halves=True)
        trainer.sampler.kernels = cuda
        trainer.sampler.draw(torch.tensor(0))
        cuda.draw_from(1, torch.tensor(0), torch.arange(9, dtype=torch.int32), 9)
        block = ItemBlock(torch.arange(48, dtype=torch.int32), torch.ones(48, 64), 1, [], torch.ones(48))
        users = UserBlock(torch.ones(3, 64), [], csr_array((3, 48)))
        cuda.merge_best(users, block, torch.zeros(3, 20, dtype=torch.int32), torch.ones(3, 20))
    return list(found.values())


def test_every_kernel_compiles_and_only_the_batchs_have_atomics(compiled):
    from dgl_dgcnhn.trainer.kernels import cuda

    sources = {file.stem: file.read_text() for file in Path(cuda.__file__).parent.glob("*.py")}
    jitted = {(file, name) for file, text in sources.items() for name in re.findall(r"jit.*\ndef (\w+)", text)}
    inlined = {(file, name) for file, name in jitted if re.search(rf"(?<!def )\b{name}\(", "".join(sources.values()))}
    assert {kernel.name for kernel in compiled} == {f"{file}.{name}" for file, name in jitted - inlined}
    assert all(re.search(r"\b(st|atom|red)[\w.]*\.global", kernel.ptx) for kernel in compiled)  # each one writes
    # The two kernels that sum over columns: whole, and in each half.
    assert len({(kernel.name, kernel.constants["STAGE"]) for kernel in compiled if "STAGE" in kernel.constants}) == 6
    with_atomics = {kernel.name for kernel in compiled if re.search(r"\b(atom|red)\.", kernel.ptx)}
    assert with_atomics == {"pairs._gradients", "pairs._draws"}


def test_no_kernel_spills_and_rows_are_loaded_several_values_at_a_time(compiled):
    assert [kernel.name for kernel in compiled if kernel.spilled] == []
    of_rows = [x for x in compiled if x.name.startswith(("spmm", "gather", "pairs._scores", "pairs._gradients"))]
    assert {kernel.constants["D"] for kernel in of_rows} >= {56, 64}
    for kernel in of_rows:
        gathers = kernel.name != "spmm._emit" and kernel.constants.get("STAGE") != 2
        wide = len(re.findall(r"ld\.global\.v[24]\.b32", kernel.ptx))
        assert wide >= (4 if gathers else 1) and "ld.global.b16" not in kernel.ptx, kernel.name
    assert not any("bar.sync" in kernel.ptx for kernel in compiled if kernel.name == "pairs._scores")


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
