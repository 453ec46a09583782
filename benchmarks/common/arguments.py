"""The command-line arguments that several benchmarks take."""

import argparse
from pathlib import Path


def parser_with_text(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("text", type=Path, help='JSON lines with a "text" each, such as LAMBADA\'s test set')
    return parser


def parser_with_folder(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="where to keep temporary files")
    return parser
