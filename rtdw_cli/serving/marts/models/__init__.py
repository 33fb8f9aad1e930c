"""Ready-made marts from history. docs/models.md tells what each holds."""

from rtdw_cli.errors import UsageError
from rtdw_cli.serving.marts.definition import Definition
from rtdw_cli.serving.marts.models.balances import Balances
from rtdw_cli.serving.marts.models.dimension import Dimension
from rtdw_cli.serving.marts.models.facts import Facts
from rtdw_cli.serving.marts.models.frozen import SideBySide
from rtdw_cli.serving.marts.models.model import Model
from rtdw_cli.serving.marts.models.states import States
from rtdw_cli.serving.marts.models.vault import Hub, Link, Satellite
from rtdw_cli.serving.marts.models.vault_plan import VAULT, VaultPlan
from rtdw_cli.serving.marts.recipe import Recipe
from rtdw_cli.warehouse.snapshot import Snapshot

_MODELS: dict[str, type[Model]] = {
    "dimension": Dimension,
    "facts": Facts,
    "states": States,
    "balances": Balances,
    "frozen": SideBySide,
    "hub": Hub,
    "link": Link,
    "satellite": Satellite,
}


def recipe_for(definition: Definition) -> Recipe:
    if definition.model not in _MODELS:
        raise UsageError(
            f"there is no model {definition.model}.", f"The models: {', '.join([*_MODELS, VAULT])}"
        )
    return _MODELS[definition.model](definition)


def expand(definition: Definition, snapshot: Snapshot) -> list[Definition]:
    """The marts that a definition stands for."""
    return VaultPlan(definition, snapshot).definitions if definition.model == VAULT else [definition]
