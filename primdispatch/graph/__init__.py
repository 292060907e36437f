"""Whole networks: one graph for every front end, and one program for each set of input sizes.

A front end makes `Node`s with `views`, `arithmetic` and `layers`, inside the function that it gives
to `Network`. That rewrites them (`passes`), decides where each is stored (`places`), and then for
each new size dispatches them, plans the arena and loads the program (`program`).
"""
