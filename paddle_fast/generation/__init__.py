"""Private: what a loaded model does, from its arguments to its results.

A call of `Model.generate` (_model.py) passes through these modules in turn:

_inputs.py     pads the strings, messages or ids into arrays
_options.py    turns keywords such as num_beams into a `SearchOptions`
_batch.py      holds both, and makes the `GenerateRequest` for them
_sessions.py   has the model's session, whose running batch all callers share
_decoding.py   adds the request to that batch, and reads its hypotheses
_results.py    puts the hypotheses in order, as a `Generation`

`Model.submit` leaves the last two to the thread of _futures.py.
`Model.translate` and the command go from text to text, through _translation.py.
A static graph holds the whole search as one op instead: see _graph.py.
"""
