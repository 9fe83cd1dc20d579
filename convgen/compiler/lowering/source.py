"""Plans to CUDA text."""

from collections.abc import Iterator

from convgen.emit.constants import without_unread_constants
from convgen.emit.expressions import functions
from convgen.emit.helpers import helpers_for
from convgen.emit.render import render
from convgen.emit.size_parameters import Constants
from convgen.ir.dtypes import DType
from convgen.ir.matmul import Attention
from convgen.ir.size import Size
from convgen.kernels.core.cost import on_tensor_cores
from convgen.kernels.core.family import Parameter, Plan
from convgen.kernels.core.tensor import Scratch, Tensor
from convgen.program.records import Divisor, Packed, Program, TensorMap
from convgen.program.target import Target

_UNNAMED = "\0"  # stands for a kernel's name, until its text is known to be new


class Kernels:
    """The distinct kernels of one net. Plans that render alike share one."""

    def __init__(self, net_name: str) -> None:
        self._net_name = net_name
        self._names: dict[str, str] = {}  # by text
        self._plans: list[Plan] = []

    def add(self, plan: Plan) -> tuple[str, list[Size | Divisor]]:
        """Its kernel's name, and the arguments for the open sizes that this reads."""
        constants = Constants(plan.task.open_sizes)
        text, sizes = constants.passed_to(without_unread_constants(_render_kernel(plan, constants)))
        if text not in self._names:
            self._names[text] = f"{self._net_name}_{plan.template.split('/')[-1]}_{len(self._names)}"
            self._plans.append(plan)
        return self._names[text], sizes

    def device_code(self, program: Program, target: Target) -> str:
        tasks = [stage for plan in self._plans for stage in plan.task.stages]
        dtypes = {task.dtype for task in tasks} | {
            t.dtype for task in tasks for t in (*task.tensors, task.output)
        }
        dtypes |= {task.op.weight_dtype for task in tasks if task.op.in_eight_bits}
        epilogues = [(task.epilogue, task.output.dtype) for task in tasks]
        epilogues += [(task.prologue.expr, task.dtype) for task in tasks if task.prologue]
        attentions = [task.op for task in tasks if isinstance(task.op, Attention)]
        epilogues += [(expr, DType.FLOAT32) for op in attentions for expr in (op.scores, op.gate)]
        products = [task for task in tasks if task.multiply_adds and on_tensor_cores(task)]
        kernels = [text.replace(_UNNAMED, name) for text, name in self._names.items()]
        helpers = helpers_for(
            kernels,
            program=program,
            target=target,
            element_types={dtype.cuda for dtype in dtypes},
            mma_types=sorted({task.dtype.cuda for task in products if task.dtype.bytes > 1}),
            byte_products=sorted(
                {(t.dtype.cuda, t.weight_dtype.cuda) for t in products if t.dtype.bytes == 1}
            ),
            functions=functions(epilogues),
        )
        return render("device_code.cu.j2", program=program, helpers=helpers, kernels=kernels)


def _render_kernel(plan: Plan, constants: Constants) -> str:
    return render(
        f"kernels/{plan.template}.cu.j2",
        name=_UNNAMED,
        plan=plan,
        constants=constants,
        task=plan.task,
        target=plan.task.target,
        parameters=list(_declarations(plan)),
        **plan.values,
    )


def _declarations(plan: Plan) -> Iterator[str]:
    for qualifier, parameters in (("const ", plan.reads), ("", plan.writes)):
        for name, value in parameters.items():
            if isinstance(value, Size):
                yield f"int {name}"
            elif isinstance(value, TensorMap):
                yield f"const __grid_constant__ TensorMap {name}"
            else:
                restrict = "__restrict__ " if _may_restrict(value, plan.task.target) else ""
                yield f"{qualifier}{value.dtype.cuda} *{restrict}{name}"


def _may_restrict(value: Parameter, target: Target) -> bool:
    """A load through a restricted pointer may move above the wait for the kernel that writes it."""
    storage = value.storage if isinstance(value, Tensor) else value
    return isinstance(storage, Packed) or not (
        target.features.dependent_launch or isinstance(storage, Scratch)
    )
