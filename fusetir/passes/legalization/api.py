"""The passes that legalize."""

from typing import Any

from tvm import relax
from tvm.ir.transform import Sequential

from fusetir.compat.kernels import SUPPORTS_KERNELS
from fusetir.module_pass import Pass


def legalize() -> Any:
    """TVM's LegalizeOps, with its wrong values mended from TVM 0.27 on."""
    if not SUPPORTS_KERNELS:
        return relax.transform.LegalizeOps()
    from fusetir.passes.legalization import (
        fills,
        identities,
        norms,
        precision,
        scatters,
        unbinding,
        zeros,
    )

    mended = fills, norms, precision, scatters, zeros
    operators = relax.transform.LegalizeOps(
        {name: legalizer for each in mended for name, legalizer in each.LEGALIZERS.items()}
    )
    repairs = [unbinding.UnbindOuterLoops(), identities.StartFromIdentities()]
    return Sequential([operators, *repairs], name="Legalize")


def dispatch() -> list[Any]:
    """The passes for the operators that LegalizeOps leaves: sampling, sorts and scans."""
    sampling, sorting = relax.backend.DispatchSampling(), relax.backend.DispatchSortScan()
    if not SUPPORTS_KERNELS:
        return [sampling, sorting]
    from fusetir.passes.legalization.scans import LegalizeScans

    return [sampling, LegalizeScans(), sorting]


class WriteOutChoices(Pass):
    """Makes the constants of each `where`, and constant masks, known to their kernels."""

    def __init__(self) -> None:
        from fusetir.passes.legalization.choices import with_choices_written_out
        from fusetir.passes.legalization.masks import with_masks_written_out

        super().__init__(lambda mod: with_choices_written_out(with_masks_written_out(mod)))


class StoreChannelsLast(Pass):
    """Keeps the activations of a convolutional network with their channels contiguous."""

    def __init__(self) -> None:
        from fusetir.passes.legalization.channels import with_channels_stored_last

        super().__init__(with_channels_stored_last)
