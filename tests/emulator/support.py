"""Short ways to make a kernel for a test."""

import numpy as np

from convgen.emulator import launch
from convgen.nvrtc import compile_cuda

HEADER = ".version 9.0\n.target sm_90a\n.address_size 64\n"
REGISTERS = ".reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<64>; .reg .b64 %d<8>;"


def cuda(parameters, body, arch="sm_80", preamble=""):
    """The PTX of a kernel `k`, in which `t` is the thread and `i` the thread's place in the grid."""
    indices = "const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;"
    return compile_cuda(
        f'{preamble}\nextern "C" __global__ void k({parameters}) {{ {indices}\n{body}\n}}', arch
    ).ptx


def ptx(body, parameters=".param .u64 data"):
    return f"{HEADER}.visible .entry k({parameters})\n{{\n{REGISTERS}\n{body}\n}}\n"


def upload(machine, array):
    address = machine.allocate(array.nbytes)
    machine.write(address, array)
    return address


def evaluate(opcode, result, *inputs, tail=""):
    """Runs one instruction with a thread for each element of the inputs. `result` is a dtype."""
    inputs = np.broadcast_arrays(*inputs)
    out = np.zeros(len(inputs[0]), result)
    arrays = [out, *map(np.array, inputs)]
    names = [f"%{'hhrd'[array.itemsize.bit_length() - 1]}{n}" for n, array in enumerate(arrays)]

    def place(n):
        return f"ld.param.u64 %d7, [p{n}]; mad.wide.u32 %d7, %r9, {arrays[n].itemsize}, %d7;"

    loads = [
        f"{place(n)} ld.global.b{8 * arrays[n].itemsize} {names[n]}, [%d7];" for n in range(1, len(arrays))
    ]
    if out.dtype == bool:
        work = f"{opcode} %p0, {', '.join(names[1:])}{tail}; selp.b16 %h0, 1, 0, %p0;"
    else:
        work = f"{opcode} {', '.join(names)}{tail};"
    body = [
        "mov.u32 %r9, %tid.x;",
        *loads,
        work,
        f"{place(0)} st.global.b{8 * out.itemsize} [%d7], {names[0]};",
    ]
    launch(
        ptx("\n".join(body), ", ".join(f".param .u64 p{n}" for n in range(len(arrays)))),
        "k",
        1,
        len(out),
        arrays,
    )
    return out
