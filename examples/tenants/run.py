"""Runs the app and the service on loopback, kills the app, and shows that no tenant's spending is lost."""

from dapr_keepalive.demo.processes import wait_until
from examples.launcher import RunningExample, launch_example

BUDGETS = {"north": 100, "south": 500}


def main(example: RunningExample) -> None:
    def charge_tenants(amount: int) -> None:
        print(f"Each tenant is charged {amount}.")
        for tenant in BUDGETS:
            example.post_to_sidecar(f"publish/pubsub/charges-{tenant}", {"amount": amount})

    example.post_to_sidecar("actors/Notifier/main/method/Start")
    for tenant, budget in BUDGETS.items():
        example.post_to_sidecar(f"actors/Spending/{tenant}/method/Start", {"budget": budget})
        print(f"{tenant} starts with a budget of {budget}.")
    example.start_service("kit://Spending,Notifier")

    charge_tenants(60)
    wait_until(
        lambda: all(example.read_state("Spending", tenant, "total") == 60 for tenant in BUDGETS),
        "the charges to be counted",
    )
    example.kill_app_and_wait_for_healing()
    charge_tenants(60)
    print(*wait_until(lambda: example.find_log_lines("ALERT"), "an alert"), sep="\n")


if __name__ == "__main__":
    with launch_example("tenants") as running_example:
        main(running_example)
