"""The one cost model: what a program computes, moves and holds, and how long that takes."""
