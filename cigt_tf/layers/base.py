"""The base class of our layers: their precision, their weights' roles, and their sublayers."""

import enum
from collections.abc import Iterator, Sequence
from typing import Any, override

import keras

type Shape = tuple[Any, ...]  # the batch size comes first, and may be None

serializable = keras.saving.register_keras_serializable(package="cigt_tf")


class WeightRole(enum.Enum):
    """What a weight is for. Optimizers and weight transfer select weights by it."""

    MATRIX = "a hidden layer's kernel"
    DEPTHWISE = "a depthwise kernel"
    VECTOR = "a bias, or a norm's scale or offset"
    HEAD = "the classifier's kernel or bias, whose last axis is the class"
    STATISTIC = "a moving average, which has no gradient"


class BaseLayer(keras.layers.Layer):
    """A layer that stores float32 weights and computes in the dtype of its input.

    One model can therefore train in bfloat16, and be evaluated, saved and exported in float32.

    Attributes:
        weight_roles: For each of the layer's own weights, by attribute name.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False, "dtype": "float32"})
        self.weight_roles: dict[str, WeightRole] = {}

    def declare_weight(
        self, name: str, role: WeightRole, shape: Shape, initializer: keras.Initializer | str
    ) -> keras.Variable:
        self.weight_roles[name] = role
        # Every replica computes the same statistics, so each updates its own copy.
        local = {"trainable": False, "aggregation": "none"} if role is WeightRole.STATISTIC else {}
        return self.add_weight(shape=shape, initializer=initializer, name=name, **local)

    def list_sublayers(self) -> Sequence[keras.layers.Layer]:
        """Return the layers directly inside this one."""
        return ()

    @override
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def build_config(self, *attribute_names: str, **arguments: object) -> dict[str, Any]:
        """Return a Keras config with the named attributes and `arguments`."""
        attributes = {name: getattr(self, name) for name in attribute_names}
        return {**super().get_config(), **attributes, **arguments}


def find_layers[T](layer_type: type[T], root: keras.layers.Layer) -> Iterator[T]:
    """Yield every layer of `layer_type` in `root`, depth first."""
    if isinstance(root, layer_type):
        yield root
    for sublayer in root.list_sublayers() if isinstance(root, BaseLayer) else ():
        yield from find_layers(layer_type, sublayer)


def list_weights(root: keras.layers.Layer) -> list[tuple[BaseLayer, str, WeightRole]]:
    """Return the layer, the name and the role of every declared weight in `root`."""
    layers = find_layers(BaseLayer, root)
    return [(layer, name, role) for layer in layers for name, role in layer.weight_roles.items()]
