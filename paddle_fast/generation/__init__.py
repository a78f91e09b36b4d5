"""Private: what a loaded model does, from its arguments to its results.

A call of `Model.generate` (_model.py) passes through these modules in turn:

_inputs.py     pads the strings, messages or ids into arrays
_options.py    turns keywords such as num_beams into a `SearchOptions`
_batch.py      holds both, and makes the `GenerateRequest` for any of the rows
_scheduler.py  decides which rows run together
_decoding.py   runs a request through engine/_calls.py, and reads its hypotheses
_results.py    puts the hypotheses in order, as a `Generation`

`Model.translate` and the command go from text to text, through _translation.py.
A static graph holds the whole search as one op instead: see _graph.py.
"""
