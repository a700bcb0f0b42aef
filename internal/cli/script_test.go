package cli_test

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/berth/berth/internal/cli"
	"github.com/berth/berth/internal/testkit/lab"
)

func TestMain(m *testing.M) {
	giveUpTheFirewall()
	testscript.Main(m, map[string]func(){"berth": func() { os.Exit(cli.Main()) }})
}

// TestScript runs the scripts in testdata/script. Each has:
//
//   - $ROOT, the repository, and $LISTEN and $XDS_LISTEN, loopback addresses
//     of its own, with $BERTH_SERVER pointing at $LISTEN
//   - status N PROGRAM ARG...: run it, and expect this exit status
//   - eventually REGEXP PROGRAM ARG...: run it until it succeeds with output that matches
//   - setenv NAME: set a variable to the last command's output
func TestScript(t *testing.T) {
	root := lab.Root(t)
	testscript.Run(t, testscript.Params{
		Dir: "testdata/script",
		Setup: func(env *testscript.Env) error {
			env.Setenv("LISTEN", lab.FreeAddress(t).String())
			env.Setenv("XDS_LISTEN", lab.FreeAddress(t).String())
			env.Setenv("BERTH_SERVER", "http://"+env.Getenv("LISTEN"))
			env.Setenv("BERTH_RUN_DIR", env.WorkDir+"/.run")
			env.Setenv("HOME", env.WorkDir)
			env.Setenv("ROOT", root)
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"status":     status,
			"eventually": eventually,
			"setenv": func(ts *testscript.TestScript, _ bool, args []string) {
				ts.Setenv(args[0], strings.TrimSpace(ts.ReadFile("stdout")))
			},
		},
	})
}

func status(ts *testscript.TestScript, _ bool, args []string) {
	got := "exit status 0"
	if err := ts.Exec(args[1], args[2:]...); err != nil {
		got = err.Error()
	}
	if want := fmt.Sprintf("exit status %s", args[0]); got != want {
		ts.Fatalf("got %s, want %s", got, want)
	}
}

func eventually(ts *testscript.TestScript, _ bool, args []string) {
	pattern := regexp.MustCompile("(?m)" + args[0])
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		if ts.Exec(args[1], args[2:]...) == nil && pattern.MatchString(ts.ReadFile("stdout")) {
			return
		}
	}
	ts.Fatalf("the output never matched %s", args[0])
}
