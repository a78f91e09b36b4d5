"""The live library that `make test-paddlenlp` has put on the path: one in each run."""

import importlib
import importlib.util
import zlib  # noqa: F401  (PaddleNLP 2.8 crashes if Paddle's own zlib is loaded first.)

NAME = "paddleformers" if importlib.util.find_spec("paddleformers") else "paddlenlp"
package = importlib.import_module(NAME)
transformers = importlib.import_module(f"{NAME}.transformers")

IS_PADDLEFORMERS = NAME == "paddleformers"
IS_PADDLENLP_2 = not IS_PADDLEFORMERS and package.__version__.startswith("2.")
IS_PADDLENLP_3 = not (IS_PADDLEFORMERS or IS_PADDLENLP_2)
