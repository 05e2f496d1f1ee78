"""The columns whose names and meanings every stage shares."""

LABEL = "label"
SPLIT = "split"
TWIN = "twin"
SYNTHETIC = "synthetic"
ROW_ID = "row_id"
PREDICTION = "prediction"
SCORE = "score"
IMAGE = "image"
ALLOWED = "allowed"
TIMESTAMP = "timestamp"
CAPTURE = "capture"

TRAIN, VALID, TEST = SPLITS = ("train", "valid", "test")

# The columns that stages write. `import` never makes one of them a feature.
RESERVED = (LABEL, SPLIT, TWIN, SYNTHETIC, ROW_ID, PREDICTION, SCORE, IMAGE, ALLOWED)
CONTEXT = (TIMESTAMP, CAPTURE, "src_ip", "src_port", "dst_ip", "dst_port")
