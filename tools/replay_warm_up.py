"""Load a SavedModel as TF Serving does, and replay its warm-up requests as one batch each.

It needs tensorflow and tensorflow-serving-api alone, so it can check an older TensorFlow.

    python tools/replay_warm_up.py RUN/export/saved_model/1
"""

import collections
import sys

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog


def main(directory: str) -> None:
    batches = collections.defaultdict(list)
    for record in tf.data.TFRecordDataset(f"{directory}/assets.extra/tf_serving_warmup_requests"):
        request = PredictionLog.FromString(record.numpy()).predict_log.request
        ((name, proto),) = request.inputs.items()
        batches[request.model_spec.signature_name, name].append(tf.make_ndarray(proto))

    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        signatures = tf.compat.v1.saved_model.load(session, ["serve"], directory).signature_def
        for (signature_name, name), tensors in sorted(batches.items()):
            signature = signatures[signature_name]
            fetches = {key: info.name for key, info in signature.outputs.items()}
            outputs = session.run(fetches, {signature.inputs[name].name: np.concatenate(tensors)})
            shapes = (f"{key} {outputs[key].shape}" for key in sorted(outputs))
            print(f"{signature_name}: {', '.join(shapes)}")


if __name__ == "__main__":
    main(sys.argv[1])
