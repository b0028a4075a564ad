import sys

from dejarun._cli import main

sys.exit(main())
