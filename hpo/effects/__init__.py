"""What a trial changes outside itself, in variables and in files.

Trials that change nothing which another reads may run side by side. Any others run one at a time.
"""
