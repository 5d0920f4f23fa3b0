from lossscale_bench.cli.main import main

main()
