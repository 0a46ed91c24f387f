from etx.cli import main

main()
