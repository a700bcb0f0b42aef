package cli

import (
	"strings"
	"testing"
)

func TestRangesImportPrintsClosedRanges(t *testing.T) {
	var out strings.Builder
	cmd := rangesImportCommand()
	cmd.SetArgs([]string{"-"})
	cmd.SetIn(strings.NewReader("gameservers: {maxPort: 7099, additionalPortRanges: {tools: [9000, 9099]}}"))
	cmd.SetOut(&out)
	if err := cmd.Execute(); err != nil {
		t.Fatal(err)
	}
	const want = `ranges:
  - name: default
    ports: 7000-7099
    allow: []
    managedBy: agones
  - name: tools
    ports: 9000-9099
    allow: []
    managedBy: agones
`
	if _, got, _ := strings.Cut(out.String(), "\n"); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}
