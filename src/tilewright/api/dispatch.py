"""The hot path: from arrays to a launch in two dictionary look-ups."""

from typing import Any

from tilewright.api.call import Call, OverlapError, default_device, remember
from tilewright.api.request import Options, Request
from tilewright.api.staging import CALLS_KEPT, Staging
from tilewright.arrays.lookup import KINDS
from tilewright.epilogue.trace import Scalar

Calls = dict[Any, Call]
"""By the arrays' layouts, for one set of options."""

_by_options: dict[Options, Calls] = {}


def calls_for(options: Options) -> Calls:
    try:
        calls = _by_options.get(options)
    except TypeError:
        given = ", ".join(
            f"{name}={value!r}" for name, value in zip(options._fields[:5], options, strict=False)
        )
        raise TypeError(f"an option has the wrong type, among {given}") from None
    return remember(_by_options, options, {}, CALLS_KEPT // 4) if calls is None else calls


def run_known(calls: Calls, inputs: tuple[Any, ...], scalars: tuple[Scalar, ...], out: Any) -> Any:
    """Runs a product whose layouts are in `calls`. Returns None, having done nothing, for any other."""
    kind = KINDS[type(inputs[0])]
    outs = () if out is None else out if type(out) is tuple else (out,)
    probe = kind.probe(inputs + outs)
    if probe is None or (call := calls.get(probe[0])) is None:
        return None
    if call.default_device and call.default_device != default_device():
        return None
    addresses = probe[1]
    if outs:
        try:
            call.run(addresses, scalars)
        except OverlapError:
            return None
        kind.written(outs)
    else:
        for allocate in call.allocators:
            result, address = allocate()
            addresses += (address,)
            outs += (result,)
        call.run(addresses, scalars)
        if not call.meaning.shape:
            outs = tuple(kind.present(result, inputs[0]) for result in outs)
    return outs if call.returns_tuple else outs[0]


def learn(calls: Calls, staging: Staging) -> None:
    """Adds the staged request's layouts to `calls`, if its arrays can be used as they are."""
    probe = staging.kind.probe(staging.arrays)
    if probe is not None and (call := staging.direct_call(probe[1])) is not None:
        remember(calls, probe[0], call, CALLS_KEPT)


def run(calls: Calls, request: Request, out: Any) -> Any:
    result = run_known(calls, request.inputs, request.scalars, out)
    return run_unknown(calls, request, out) if result is None else result


def run_unknown(calls: Calls, request: Request, out: Any) -> Any:
    staging = Staging(request, out)
    learn(calls, staging)
    result = run_known(calls, request.inputs, request.scalars, out)
    if result is None:
        results = staging.run()
        return results if request.formula.returns_tuple else results[0]
    return result
