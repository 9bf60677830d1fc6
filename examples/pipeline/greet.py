"""The program that the pipeline builds, tests and deploys."""


def main() -> None:
    print("hello")
