version: "2"

run:
  allow-parallel-runners: true

linters:
  default: standard
  enable:
    - depguard
    - durationcheck
    - errorlint
    - gocheckcompilerdirectives
    - nolintlint
    - unconvert
    - wastedassign
  settings:
    staticcheck:
      dot-import-whitelist: [github.com/goverbs/goverbs/internal/testutil/errtest]
    nolintlint:
      require-explanation: true
      require-specific: true
    # Imports point one way: rsocket, rdmacm, mad, uverbs, the internal packages, then work and
    # sys, then abi. The compiler refuses a cycle, and these rules refuse the rest.
    # An entry that ends in $ is one package; any other is a prefix.
    depguard:
      rules:
        unsafe:
          files: ["$all", "!**/internal/**", "!**/integration/bench/cgo/**"] # cgo imports it
          deny:
            - { pkg: unsafe$, desc: unsafe stays in internal/ }
        cgo:
          files: ["$all", "!**/integration/**"]
          deny:
            - { pkg: C$, desc: only the peers that tests compare with use cgo }
        library-and-commands: # So go list -deps of them shows none of the tests' support.
          list-mode: strict
          files: ["$all", "!$test", "!**/integration/**", "!**/internal/testutil/**", "!**/cmdtest/**", "!**/wiretest/**"]
          allow:
            - $gostd
            - golang.org/x/sys
            - github.com/vishvananda/netlink
            - github.com/goverbs/goverbs/
          deny:
            - { pkg: github.com/goverbs/goverbs/integration, desc: it is for tests }
            - { pkg: github.com/goverbs/goverbs/internal/testutil, desc: it is for tests }
            - { pkg: github.com/goverbs/goverbs/cmd/internal/cmdtest, desc: it is for tests }
            - { pkg: github.com/goverbs/goverbs/mad/internal/wiretest, desc: it is for tests }
        netlink:
          files: ["$all", "!$test", "!**/integration/**", "!**/netlinkls/**"]
          deny:
            - { pkg: github.com/vishvananda/netlink, desc: only programs that use netlinkls should depend on it }
        drivers:
          files: ["$all", "!$test", "!**/integration/**", "!**/testutil/**", "!**/uverbs/dispatch.go"]
          deny:
            - { pkg: github.com/goverbs/goverbs/internal/provider/, desc: only uverbs/dispatch.go knows the drivers }
        leaves:
          list-mode: strict
          files: ["**/internal/abi/**", "**/internal/errs/**", "**/negotiation/**", "!$test"]
          allow:
            - $gostd
        sys-and-work:
          list-mode: strict
          files: ["**/internal/sys/**", "**/uverbs/work/**", "!$test"]
          allow:
            - $gostd
            - golang.org/x/sys
            - github.com/goverbs/goverbs/internal/abi$
            - github.com/goverbs/goverbs/internal/errs$
        internal:
          list-mode: strict
          files: ["**/internal/**", "!$test", "!**/cmd/**", "!**/integration/**", "!**/mad/**", "!**/testutil/**"]
          allow:
            - $gostd
            - golang.org/x/sys
            - github.com/goverbs/goverbs/internal/
            - github.com/goverbs/goverbs/uverbs/work$
        management:
          files: ["**/mad/**", "**/netlinkls/**", "!$test"]
          deny:
            - { pkg: github.com/goverbs/goverbs/rdmacm, desc: management lies below connections }
        commands:
          files: ["**/cmd/**", "!**/integration/**", "!**/cmdtest/**", "!$test"]
          deny:
            - { pkg: github.com/goverbs/goverbs/internal/, desc: commands use only the public API }
        emulator: # It must not repeat the library's mistakes.
          list-mode: strict
          files: ["**/integration/guest/internal/emulator/**"]
          allow:
            - $gostd
            - golang.org/x/sys
            - github.com/goverbs/goverbs/integration/guest/internal/emulator
        rdmatest:
          list-mode: strict
          files: ["**/internal/testutil/rdmatest/**", "!$test"]
          allow:
            - $gostd
  exclusions:
    rules:
      - linters: [errcheck]
        source: '^\s*defer .*\.Close\('
      - linters: [errcheck]
        path: _test\.go$
        text: 'Close` is not checked'

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
