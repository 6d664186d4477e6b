"""The option that names measured roofs."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--roofs",
        metavar="FILE",
        help="a result of `gpuscope bench`, whose measured peaks replace the data sheet's",
    )
