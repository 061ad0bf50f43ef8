"""The settings of the encoder and of its training."""

from typing import Annotated

from pydantic import Field

from dgl_dgcnhn.common.settings import Proportion, Weight
from dgl_dgcnhn.recommender.terms.term import SharedSettings


class SequenceSettings(SharedSettings):
    sequence: Weight = 0.0
    """the weight of an attention encoder's score for the user's next item: see [Order](order.md#the-encoder)"""
    sequence_epochs: Annotated[float, Field(gt=0, le=1e5)] = 20.0
    """the encoder's epochs"""
    sequence_lr: Annotated[float, Field(gt=0, le=1)] = 0.005
    """the encoder's learning rate"""
    sequence_dropout: Proportion = 0.3
    """the encoder's dropout"""
    sequence_negatives: Annotated[int, Field(ge=1, le=2**14)] | None = None
    """the items against which a whole batch is scored; by default a tenth of all, from 256 to 1,024"""
    sequence_length: Annotated[int, Field(ge=1, le=512)] = 50
    """the most events that the encoder reads"""
    sequence_dim: Annotated[int, Field(ge=2, le=1024, multiple_of=2)] = 64
    """the encoder's width"""
    sequence_layers: Annotated[int, Field(ge=1, le=16)] = 1
    """the encoder's layers"""
