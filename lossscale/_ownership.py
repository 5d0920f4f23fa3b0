"""Which kind of object updates each loss scale. The scales themselves know nothing of their users."""

import weakref

from lossscale.scales import LossScale

_owners: weakref.WeakKeyDictionary[LossScale, str] = weakref.WeakKeyDictionary()


def claim_scale(loss_scale: LossScale, owner: str, is_shared: bool) -> None:
    """Registers `owner` as the class that updates `loss_scale`. With `is_shared`, several instances of it may."""
    if "state" not in vars(loss_scale):  # A subclass's constructor need not call the base class's.
        LossScale.__init__(loss_scale)
    previous = _owners.get(loss_scale)
    if loss_scale.state and previous is not None and not (is_shared and previous == owner):
        raise ValueError(
            f"loss_scale={loss_scale!r} already belongs to a {previous}, and both owners would update it. Create "
            "one scale for each wrapper, and another for tapes."
        )
    _owners[loss_scale] = owner
