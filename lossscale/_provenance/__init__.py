"""Which loss scale a gradient carries.

`origin` defines what is known of a tensor, and how an operation combines that. `hooks` marks what tapes return,
`follower` propagates marks in eager code, and `resolve` through graphs. `tracker` derives a divisor or an error.
"""
