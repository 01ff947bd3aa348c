from dapr_keepalive.cli import main

main()
