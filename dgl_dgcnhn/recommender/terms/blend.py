"""The registered terms, with the settings that a config gives them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.recommender.terms.attributes import Attributes
from dgl_dgcnhn.recommender.terms.baskets import Baskets
from dgl_dgcnhn.recommender.terms.followers import Followers
from dgl_dgcnhn.recommender.terms.graph import Graph
from dgl_dgcnhn.recommender.terms.neighbours import Neighbours
from dgl_dgcnhn.recommender.terms.own import Own
from dgl_dgcnhn.recommender.terms.popularity import Popularity
from dgl_dgcnhn.recommender.terms.profile import Profile
from dgl_dgcnhn.recommender.terms.sequence import NextItemEncoder
from dgl_dgcnhn.recommender.terms.term import SharedSettings, Term
from dgl_dgcnhn.recommender.terms.trend import Trend

# The others' weights are relative to the first one's, and the search chooses them in this order.
TERMS: list[type[Term[Any]]] = [
    Graph,
    Own,
    Neighbours,
    Baskets,
    Followers,
    NextItemEncoder,
    Trend,
    Profile,
    Attributes,
    Popularity,
]

# Ways for the search to move two weights at once, before the first alone. What is on the rise is the trend less the
# popularity: the two are so alike that neither may seem to help by itself.
JOINT_MOVES = {"trend": {"trend": 1.0, "popularity": -0.6}}


@dataclass(frozen=True)
class Blend:
    shared: SharedSettings
    terms: tuple[Term[Any], ...]

    @staticmethod
    def of(settings: Settings) -> "Blend":
        """Returns the blend of those `blend.*` settings, which are named without the prefix."""
        own = [{key: settings[key] for key in term.Settings.model_fields.keys() & settings} for term in TERMS]
        terms = tuple(term(term.Settings(**each)) for term, each in zip(TERMS, own, strict=True))
        of_terms = {key for each in own for key in each} - SharedSettings.model_fields.keys()
        blend = Blend(SharedSettings(**{key: x for key, x in settings.items() if key not in of_terms}), terms)
        if not (any(term.is_on for term in terms) or blend.needing_a_target()):
            raise ValueError(f"Every weight of the blend is 0. Set one, such as blend.{TERMS[0].weights[0]}")
        if unknown := [name for name in blend.shared.new_only or () if name not in blend.weights]:
            raise ValueError(f"blend.new_only has no weight {unknown[0]!r}. Name some of {', '.join(blend.weights)}")
        return blend

    def settings(self) -> Settings:
        return {key: value for term in self.terms for key, value in term.settings.model_dump().items()}

    @property
    def repeats(self) -> bool:
        return self.shared.repeats

    @cached_property
    def weights(self) -> dict[str, float]:
        return {name: getattr(term.settings, name) for term in self.terms for name in term.weights}

    def widest(self) -> "Blend":
        """Returns it with every term on that some list needs."""
        more = {name: x for name, x in (self.shared.new_only or {}).items() if x and not self.weights[name]}
        return Blend.of(self.settings() | more) if more else self

    def needing_a_target(self) -> list[str]:
        return [name for term in self.terms for name in term.with_a_target if self.weights[name]]

    def needing(self, need: str) -> list[str]:
        """Returns the settings that are on, and need that of a log."""
        shared = self.shared
        of_all: dict[str, Settings] = {
            "times": {"history_half_life": shared.history_half_life, "cold=recent": shared.cold == "recent"},
            "order": {"history_recency": shared.history_recency < 1},
        }
        names = [term.weights[0] for term in self.widest().terms if term.needs == need and term.is_on]
        return names + [name for name, is_on in of_all.get(need, {}).items() if is_on]
