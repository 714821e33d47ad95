from forerun.frontends.cli import main

main()
