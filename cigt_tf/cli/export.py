"""cigt export"""

import cigt_tf
from cigt_tf.cli.flags import Flags, Invocation
from cigt_tf.cli.formatting import LATENCY_HEADER, format_kilobytes, format_latency, format_percent
from cigt_tf.errors import CigtError


def run_command(invocation: Invocation) -> None:
    flags = Flags(invocation, "[RUN]")
    flags.add_string(
        "run_dir", "DIR", "The same as RUN. By default, the newest finished run in runs/."
    )
    flags.add_string("output_dir", "DIR", "By default, export/ in the run directory.")
    flags.add_strings(
        "quantize", "LIST", "Any of float16, dynamic and int8, to write beside float32."
    )
    flags.add_string(
        "layout",
        "NAME",
        "branch (the default): one file with IF, for CPUs. staged: a file for each unit, for "
        "accelerators. flat: one graph that runs every unit.",
    )
    flags.add_string(
        "latency",
        "TIME",
        "Take a cascade's most accurate point whose mean latency on this machine is within this, "
        "as in 40us. It is for the int8 file with --quantize=int8, and otherwise for float32.",
    )
    flags.add_string("macs", "COUNT", "The same for the mean MACs, as in 4M.")
    flags.add_string("format", "NAME", "onnx also writes model.onnx, for ONNX Runtime.")
    values, operands = flags.parse()
    if operands and values.run_dir:
        raise CigtError("Give the run once: as RUN, or as --run_dir.")

    from cigt_tf.console import format_table  # --help does not need it

    export = cigt_tf.export_run(
        operands[0] if operands else values.run_dir,
        values.output_dir,
        ",".join(values.quantize),
        values.layout or "branch",
        values.latency,
        values.macs,
        values.format or "tflite",
    )
    count = len(LATENCY_HEADER) if len(export.files[0].exit_fractions) > 1 else 1
    rows = [
        [
            str(file.path.relative_to(export.folder)),
            format_kilobytes(file.size_bytes),
            *format_latency(file.mean_us, file.worst_case_us, file.exit_fractions)[:count],
            *map(format_percent, (file.test_accuracy, file.route_agreement, file.label_agreement)),
        ]
        for file in export.files
    ]
    print(f"Exported to {export.folder}")
    print(
        format_table(
            [
                "File",
                "Size",
                *LATENCY_HEADER[:count],
                "Test accuracy",
                "Same routes",
                "Same labels",
            ],
            rows,
        )
    )
    print("Routes and labels are compared with the trained model's, on sample training images.")
    # The first row is the SavedModel, which equals the float32 TFLite file.
    for (name, *_), file in zip(rows[1:], export.files[1:], strict=True):
        if score := file.test_score:
            print(f"{name}: {score.format_headline()}.", *score.format_caveats(), sep="\n  ")
        if point := file.cascade:
            macs = f"{point.mean_macs:,} MACs on held-out images"
            print(f"{name} has the run's tiers {list(point.tiers)}, at {macs}.")
    lite_files = (file for file in export.files[1:] if file.path.suffix != ".onnx")
    fastest = min(lite_files, key=lambda file: file.mean_us).path.relative_to(export.folder)
    print(f"For LiteRT, {fastest} is the fastest on this processor. TF Serving takes saved_model.")
    if values.layout != "flat":
        print("MediaPipe takes one subgraph and one output: export with --layout=flat for it.")
    else:
        print("MediaPipe takes only the model_flat files. The table shows what they cost.")
