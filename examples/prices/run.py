"""Sends each price to three strategies and a command to one of them, with a kill of the app in between."""

from dapr_keepalive.demo.processes import wait_until
from examples.launcher import RunningExample, launch_example

LIMITS = {"bold": 110, "steady": 100, "timid": 90}


def main(example: RunningExample) -> None:
    def read_positions(field: str) -> dict[str, int | None]:
        return {name: (example.read_state("Strategy", name, "position") or {}).get(field) for name in LIMITS}

    def print_shares() -> None:
        print("  Shares:", ", ".join(f"{name} {shares}" for name, shares in read_positions("shares").items()))

    def publish_price(price: int) -> None:
        print(f"The price {price} is published once.")
        example.post_to_sidecar("publish/pubsub/prices", {"price": price})
        wait_until(lambda: set(read_positions("last_price").values()) == {price}, "every strategy to get the price")
        print_shares()

    for name, limit in LIMITS.items():
        example.post_to_sidecar(f"actors/Strategy/{name}/method/Start", {"limit": limit})
        print(f"{name} buys below {limit}.")
    example.start_service("kit://Strategy")

    publish_price(105)
    publish_price(95)
    example.kill_app_and_wait_for_healing()
    publish_price(85)
    print("A command to sell is published for steady.")
    example.post_to_sidecar("publish/pubsub/commands", {"strategy": "steady", "command": "sell"})
    wait_until(lambda: read_positions("shares")["steady"] == 0, "steady to sell")
    print_shares()


if __name__ == "__main__":
    with launch_example("prices") as running_example:
        main(running_example)
