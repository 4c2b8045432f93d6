"""Print the gRPC and the REST request that ask TF Serving to classify a photo.

python examples/serving_requests.py photo.jpg
"""

import base64
import json
import sys
from pathlib import Path

import tensorflow as tf
from google.protobuf import json_format  # type: ignore[import-untyped,unused-ignore]
from tensorflow_serving.apis.predict_pb2 import PredictRequest

photo = Path(sys.argv[1]).read_bytes()

# Send with PredictionServiceStub(grpc.insecure_channel("localhost:8500")).Predict(request).
request = PredictRequest()
request.model_spec.name = "cigt"
request.model_spec.signature_name = "serve_bytes"
request.inputs["image_bytes"].CopyFrom(tf.make_tensor_proto([photo]))
print(json_format.MessageToJson(request, indent=None))

# POST to http://localhost:8501/v1/models/cigt:predict. The server decodes "b64" itself.
instance = {"image_bytes": {"b64": base64.b64encode(photo).decode()}}
print(json.dumps({"signature_name": "serve_bytes", "instances": [instance]}))
