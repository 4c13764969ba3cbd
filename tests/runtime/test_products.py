"""Every layout's products against float64, by each of the kernels."""

import logging
import os
import subprocess
import sys

import pytest
import torch

from hf_ladder.runtime.kernels import gpu
from hf_ladder.runtime.kernels.cpu import CpuProducts
from tests.support.matrices import (
    SPLIT_COLUMNS,
    check_codes,
    check_values,
    code_product_error,
    held_codes,
    held_values,
    random_codes,
    short_sum_error,
)

pytestmark = pytest.mark.slow  # the kernels take long to compile


def run(script, request, **environment):
    command = [sys.executable, "-c", f"from tests.support.matrices import *; {script}"]
    subprocess.run(command, env=os.environ | environment, cwd=request.config.rootpath, check=True)


@pytest.mark.parametrize("threads", [1, 2])
def test_on_this_processor(threads, monkeypatch, request):
    monkeypatch.setattr(CpuProducts, "tile_bytes", 1)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(threads)
    assert len(check_values(200)) == 3 * 3
    assert len(check_codes(200)) == 7 * 2
    assert torch.get_num_threads() == threads


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="this is an older processor")
@pytest.mark.parametrize("features", ["+avx2,+fma,+ssse3,+f16c", "+ssse3,+f16c,-avx2"])
def test_on_older_processors(features, request, tmp_path):
    settings = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    run("check_values(120); check_codes(120)", request, OMP_NUM_THREADS="1", **settings)


def test_in_tritons_interpreter(request):
    pytest.importorskip("triton")
    run("check_triton()", request, TRITON_INTERPRET="1", OMP_NUM_THREADS="1")


@pytest.mark.skipif("fake_cuda" in sys.modules or not torch.cuda.is_available(), reason="this needs a real GPU")
@pytest.mark.parametrize(("check", "kinds"), [(check_values, 6), (check_codes, 10)])
@pytest.mark.parametrize("has_short_sums", [True, False], ids=["as users get it", "with sums in float32"])
def test_on_a_gpu(check, kinds, has_short_sums, monkeypatch):
    """By default cuBLAS may add up in 16 bits, as it does for a dense model."""
    if not has_short_sums:
        for kind in ("bf16", "fp16"):
            monkeypatch.setattr(torch.backends.cuda.matmul, f"allow_{kind}_reduced_precision_reduction", False)
    assert len(check(28, device="cuda", has_short_sums=has_short_sums)) >= kinds
    assert set(gpu._verdicts.values()) == {True}


@pytest.mark.parametrize("check", [check_values, check_codes])
def test_sums_in_16_bits_pass_with_their_own_tolerance_and_no_other(check, monkeypatch):
    def split_product(left, right, out):
        parts = zip(left.split(SPLIT_COLUMNS, 1), right.split(SPLIT_COLUMNS), strict=True)
        out.copy_(sum((some.float() @ others.float()).to(left.dtype) for some, others in parts))

    monkeypatch.setattr("hf_ladder.runtime.products.matmul", split_product)
    for layout in ("values", "codes"):
        monkeypatch.setattr(f"hf_ladder.runtime.kernels.{layout}.direct_tokens", lambda columns: 0)
    check(60, has_short_sums=True)
    with pytest.raises(AssertionError):
        check(60)


@pytest.mark.parametrize("has_short_sums", [False, True])
def test_one_wrong_weight_among_513_is_beyond_the_tolerance(has_short_sums):
    torch.manual_seed(0)
    codes, inputs = random_codes((1, 65, 513), 3, 1, torch.bfloat16), torch.randn(40, 513).bfloat16()
    matrix = codes.weights()[0].double()
    allowed = code_product_error(inputs, codes, 0) + (short_sum_error(inputs, matrix) if has_short_sums else 0)
    # In each row, the weight of the middle size gets the wrong sign.
    sizes, columns = matrix.abs().median(1)
    is_caught = (2 * sizes * inputs.double()[:, columns].abs() > allowed).any(0)
    assert is_caught.float().mean() > (0.5 if has_short_sums else 0.9)


def one_of_each_layout():
    torch.manual_seed(0)
    matrices = [(torch.randn(32, 2048) * (torch.rand(32, 2048) < density)).bfloat16() for density in (0.5, 0.02)]
    codes = [random_codes((1, 32, 2048), 3, density, torch.bfloat16) for density in (0.4, 1)]
    held = [*map(held_values, matrices), *(held_codes(each, torch.bfloat16) for each in codes)]
    assert len({tuple(each.products.parts) for each in held}) == 4
    return [gpu.GpuProducts(each.products.parts, 2048) for each in held]


@pytest.mark.parametrize("capability", [80, 90])
def test_the_triton_kernel_compiles(capability, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from hf_ladder.runtime.kernels.gpu_code import decode_rows

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    tokens = torch.empty(1, dtype=torch.bfloat16)
    for products in one_of_each_layout():
        for inputs in (tokens, None):
            given = {"inputs": inputs, "outputs": tokens, "start": 0, "stop": 32} | products.arguments
            assert list(given) == decode_rows.arg_names
            fixed = {each.name for each in decode_rows.params if each.is_constexpr}
            constants = {name: value for name, value in given.items() if value is None or name in fixed}
            types = {name: "constexpr" if name in constants else mangle_type(given[name]) for name in given}
            aligned = [each for each in decode_rows.params if types[each.name][0] == "*"]
            hints = {
                (each.num,): [["tt.divisibility", 16]] for each in aligned if not each.do_not_specialize_on_alignment
            }
            source = triton.compiler.ASTSource(decode_rows, types, constants, hints)
            options = {"num_warps": products.tiling.warps, "enable_fp_fusion": True}
            compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
            assert f"sm_{capability}" in compiled.asm["ptx"]
            assert compiled.asm["cubin"]


def writes_ones(self, inputs, outputs, tokens, rows):
    outputs.fill_(1)


def cannot_start(self, *arguments):
    raise RuntimeError("no driver")


@pytest.mark.parametrize("launch", [writes_ones, cannot_start])
def test_a_kernel_that_fails_its_check_is_reported_once_and_not_used(launch, monkeypatch, caplog):
    monkeypatch.setattr(gpu, "_verdicts", {})
    monkeypatch.setattr(gpu.GpuProducts, "_launch", launch)
    inputs = torch.randn(1, 2048).bfloat16()
    with caplog.at_level(logging.WARNING):
        for products in one_of_each_layout():
            assert torch.equal(products.multiply(inputs, range(32)), inputs @ products.decompress(range(32)).T)
    assert caplog.text.count("does not work here") == 1
