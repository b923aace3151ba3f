"""The one clustering algorithm (`levels.py`), and how its clusters reach XLA (`compile.py`)."""
