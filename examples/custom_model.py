"""Your own Keras model, built from the layers in cigt_tf.model, trained with `fit` and exported."""

import cigt_tf
from cigt_tf.data.sources import SAMPLE_FILE
from cigt_tf.model import Conv, Dense, InformationGainLoss, Router, TrellisBlock, Unit

# isort: split
# cigt_tf.model has loaded TensorFlow already, without its start-up logs.
import keras
import numpy as np

images = keras.Input((28, 28, 1))
features = Conv(16, stride=2, norm=True, pool=2)(keras.layers.Rescaling(1 / 255)(images))
routing, routes = Router(2, [Dense(16, norm=True)])(features)
expert = Unit([Conv(16, norm=True, pool=2), Dense(10, relu=False)])
logits = TrellisBlock(expert, count=2, tied=True)(features, routes)
model = keras.Model(images, {"logits": logits, "routing": routing})

model.compile(
    keras.optimizers.Adam(0.005),
    loss={
        "logits": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        "routing": InformationGainLoss(balance=2),
    },
    loss_weights={"logits": 1.0, "routing": 0.3},
    jit_compile=False,  # XLA cannot compile shapes that change with the routes
)
data = np.load(SAMPLE_FILE)
labels = {"logits": data["y_train"], "routing": data["y_train"]}
model.fit(data["x_train"][..., None], labels, batch_size=100, epochs=3, verbose=2)

model.save("custom.keras")
model = keras.saving.load_model("custom.keras")
export = cigt_tf.export_model(model, data["x_train"], "custom_export", data["class_names"])
score = cigt_tf.load(export.folder / "model.tflite").evaluate("fashion_mnist_sample")
print(f"Test accuracy of model.tflite: {score.accuracy:.1%}")
