"""A row for each package."""

from collections.abc import Sequence

from gpubin.analysis.size.attribution import HIDDEN, Account
from gpubin.analysis.size.owners import Payer, Payers
from gpubin.analysis.size.rows import PackageRow
from gpubin.analysis.size.savings import Split, forecast
from gpubin.inventory.inventory import Inventory
from gpubin.io.units import apportion
from gpubin.iterables import collected
from gpubin.loading.reader import Reader
from gpubin.model import Gpu

_UNOWNED = Payer("(no package)")


def by_package(inventory: Inventory, found: list[Account], gpus: Sequence[Gpu]) -> tuple[list[PackageRow], list[str]]:
    """The rows, and warnings about what `prune` would do."""
    reader, rows = Reader(inventory), dict[Payer, PackageRow]()
    payers, pruning = Payers(reader.origins.owners), forecast(reader, gpus) if gpus else None
    spans = collected((part.library, container.span) for part in inventory.parts() for container in part.containers)

    def row_of(payer: Payer) -> PackageRow:
        if payer not in rows:
            rows[payer] = PackageRow(**payer._asdict())
        return rows[payer]

    for account in found:
        part, exact = account.library, account.download_is_exact
        payer = payers.of(part)
        if part.unpacks:
            can_empty = pruning is not None and part.root in pruning.editable and part.can_be_written
            for label, cost in account.overhead.items():
                row = row_of(payer or Payer(label))
                row.add(cost, measured=exact)
                # An archive's only bytes on disk are its hidden files, and `prune` empties those.
                code = cost.stored * (label == HIDDEN)
                split = Split(removable=cost.stored) if can_empty else Split(unremovable=code)
                _divide(row, cost.stored, code, split if pruning else None)
            continue
        row, costs = row_of(payer or _UNOWNED), [*account.overhead.values(), *account.objects.values()]
        for cost in costs:
            row.add(cost, measured=exact)
        row.count = (row.count or 0) + len(account.objects) or None
        code = sum(span.size for span in set(spans.get(part, ())))
        own = pruning.splits.get(part, Split()) if pruning else None
        _divide(row, sum(cost.stored for cost in costs), code, own)
    return list(rows.values()), pruning.warnings if pruning else []


def _divide(row: PackageRow, stored: int, code: int, split: Split | None) -> None:
    shares = [code] if split is None else [split.needed, split.removable, split.unremovable]
    # Damaged containers can overlap.
    shares = apportion(min(sum(shares), stored), shares)
    row.divide(stored - sum(shares), sum(shares), () if split is None else shares)
