package cli

import (
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

// visible returns cmd and all below it that the help lists.
func visible(cmd *cobra.Command) []*cobra.Command {
	all := []*cobra.Command{cmd}
	for _, sub := range cmd.Commands() {
		if !sub.Hidden {
			all = append(all, visible(sub)...)
		}
	}
	return all
}

func TestEveryCommandHasExamplesThatParse(t *testing.T) {
	for _, cmd := range visible(newRoot()) {
		if !strings.Contains(cmd.Example, cmd.CommandPath()) {
			t.Errorf("%s has no example of itself", cmd.CommandPath())
		}
		for line := range strings.Lines(strings.ReplaceAll(cmd.Example, "\\\n", "")) {
			checkExample(t, line)
		}
	}
}

func TestEveryNounHasListAddAndRemove(t *testing.T) {
	// An adapter announces itself, a service is made of claims, a server adds itself by an invite, and a person by berth login.
	lacks := []string{"adapters add", "services add", "services remove", "servers add", "sign-ins add"}
	root, nouns := newRoot(), 0
	for _, cmd := range root.Commands() {
		if !strings.HasPrefix(cmd.Short, "List ") && !strings.HasPrefix(cmd.GroupID, "List") {
			continue
		}
		nouns++
		if want := cmd.CommandPath() + " list"; cmd.Annotations[shortForKey] != want || !strings.HasSuffix(cmd.Name(), "s") {
			t.Errorf("%s must be a plural, and short for %s", cmd.CommandPath(), want)
		}
		for _, action := range []string{"list", "add", "remove"} {
			has := slices.ContainsFunc(cmd.Commands(), func(sub *cobra.Command) bool { return sub.Name() == action })
			if has == slices.Contains(lacks, cmd.Name()+" "+action) {
				t.Errorf("%s %s: exists is %t", cmd.CommandPath(), action, has)
			}
		}
	}
	if nouns < 9 {
		t.Errorf("found only %d nouns", nouns)
	}
}

func TestAShortFormIsItsLongForm(t *testing.T) {
	for short, long := range map[string]string{
		"apply": "ranges add", "claim": "claims add", "release": "claims remove", "allow": "grants add", "ban": "bans add",
		"token create": "tokens add", "token list": "tokens list", "token revoke": "tokens remove", "claims": "claims list",
	} {
		a, b := find(t, short), find(t, long)
		if b.CommandPath() != "berth "+long || a.Long != b.Long || a.LocalFlags().FlagUsages() != b.LocalFlags().FlagUsages() {
			t.Errorf("berth %s is not berth %s", short, long)
		}
	}
}

func TestWhatCanOpenAPortTakesDryRunAndWait(t *testing.T) {
	for _, words := range []string{
		"ranges add", "ranges remove", "claims add", "claims remove", "grants add", "grants remove", "bans add", "bans remove",
		"nodes add", "nodes remove", "nodes recover", "firewall open", "firewall remove", "reload",
	} {
		if flags := find(t, words).Flags(); flags.Lookup("dry-run") == nil || flags.Lookup("wait") == nil {
			t.Errorf("berth %s lacks --dry-run or --wait", words)
		}
	}
}

func find(t *testing.T, words string) *cobra.Command {
	cmd, rest, err := newRoot().Find(strings.Fields(words))
	if err != nil || len(rest) > 0 {
		t.Fatalf("there is no berth %s: %v", words, err)
	}
	return cmd
}

// checkExample finds the berth commands of a shell line, and checks that their flags exist.
func checkExample(t *testing.T, line string) {
	for stage := range strings.SplitSeq(line, "|") {
		words := strings.Fields(strings.TrimPrefix(strings.TrimSpace(stage), "sudo "))
		if len(words) == 0 || words[0] != "berth" {
			continue
		}
		cmd, args, err := newRoot().Find(words[1:])
		if err == nil {
			err = cmd.ParseFlags(args)
		}
		if err != nil {
			t.Errorf("%s: %v", strings.TrimSpace(line), err)
		}
	}
}
