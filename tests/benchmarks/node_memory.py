"""A real node's peak memory over one round with many distinct films."""

from common import arguments, labelled, measured


def main():
    parser = arguments(__doc__)
    parser.add_argument("--films", type=int, default=10_000)
    options = parser.parse_args()
    site = labelled(options.work, options.films, per_patient=5)
    seconds, peak = measured(
        "-m", "pleura", "simulate", site, "--rounds=1", "--out", options.work / "model.safetensors"
    )
    print(f"{options.films} films: {seconds:.0f} s, and at most {peak:.2f} GB in any one process")


if __name__ == "__main__":
    main()
