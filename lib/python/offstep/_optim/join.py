"""Uneven numbers of batches, under torch.distributed.algorithms.Join."""

from typing import Any

from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from offstep._dist.groups import find_ddp, gather_json
from offstep._gradients.hooks import weakly
from offstep._gradients.reduced import Reduced
from offstep._native import abi
from offstep._optim.session import Session
from offstep._params.index import is_external
from offstep._torch.distributed import is_first_in_join


class Follower(JoinHook):
    """Keeps a rank that has run out of batches stepping its slice."""

    def __init__(self, optimizer: Any, session: Session, divide_by_active_ranks: bool) -> None:
        self._optimizer, self._session = optimizer, session
        self._divide_by_active_ranks = divide_by_active_ranks
        # Binding is collective, and a rank may have no batch at all.
        session.bind_for_training()
        if (
            not session.collectives
            or session.process_group is None
            or any(bound.shard for bound in session.bound.values())
        ):
            raise ValueError(
                "offstep: only an optimizer with a process_group, and no parameters that are "
                "already sharded, can be in a Join"
            )
        self._ddp = find_ddp(bound.param for bound in session.bound.values())
        session.on_collective = weakly(self._announce)

    def _leads(self) -> bool:
        """Join calls main_hook once for each time that its first joinable announces itself."""
        leads = is_first_in_join(self._optimizer)
        if leads and self._ddp is not None:
            raise ValueError("offstep: under DDP, the model comes first: Join([model, optimizer])")
        return leads

    def _announce(self) -> None:
        if self._leads():
            Join.notify_join_context(self._optimizer)

    def _follow_until(self, last: int) -> None:
        while self._session.follow(self._divide_by_active_ranks) != last:
            pass

    def main_hook(self) -> None:
        if self._leads():
            self._session.follow(self._divide_by_active_ranks)
        elif self._ddp is None or self._ddp.require_forward_param_sync:  # not under no_sync()
            self._follow_until(abi.FOLLOWED_STEP)

    def _catch_up(self, is_last_joiner: bool) -> None:
        """Takes the hyperparameters that the last ranks' schedulers have reached."""
        groups, collectives = self._optimizer.param_groups, self._session.collectives
        assert collectives
        own = [
            {} if is_external(x) else {"lr": float(x["lr"]), "betas": list(map(float, x["betas"]))}
            for x in groups
        ]
        last = next(filter(None, gather_json(collectives, own if is_last_joiner else None)))
        for group, mine, theirs in zip(groups, own, last, strict=True):
            if mine != theirs:
                group.update(lr=theirs["lr"], betas=tuple(theirs["betas"]))
        self._session.state.device_steps.follow_leader(has_joined=not is_last_joiner)

    def post_hook(self, is_last_joiner: bool) -> None:
        self._session.on_collective = None
        Joinable.__init__(self._optimizer)
        self._catch_up(is_last_joiner)
        if isinstance(self._session.gradients, Reduced):
            # The others learn in this way which sums the last ranks have dropped, or left.
            if is_last_joiner:
                self._session.norm()
            self._follow_until(abi.ALL_JOINED)
            self._session.gradients.show_sums()
