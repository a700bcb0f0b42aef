package config

import (
	"strings"
	"testing"
)

func TestAMistakeInTheSettingsIsNamedWithItsLine(t *testing.T) {
	const good = `trustedProxies: [10.1.0.5]
signIn:
  issuer: https://id.example.com
  url: https://berth.example.com
  clientID: berth
  for: 7d
  groups:
    - {name: devs, role: access, ranges: [tools]}
`
	dir := t.TempDir()
	if f, err := ParseIn(dir, "f", []byte(good)); err != nil || f.Settings.SignIn.For.String() != "168h" || f.Settings.SignIn.NameClaim != "email" {
		t.Fatalf("got %+v, %v", f.Settings.SignIn, err)
	}
	for _, c := range [][4]string{
		{"10.1.0.5", "any", "f:1", "every caller"},
		{"10.1.0.5", "proxy.example.com", "f:1", "host name"},
		{"https://id", "http://id", "f:3", "must start with https"},
		{"berth.example.com", "example.com/berth", "f:4", "has a path"},
		{"clientID: berth", "clientID:", "f:5", "has no value"},
		{"for: 7d", "for: 7", "f:6", "not a duration"},
		{"for: 7d", "clientSecret: x", "f:6", "clientSecretFile"},
		{"for: 7d", "clientSecretFile: missing", "f:6", "missing"},
		{"role: access", "role: workload", "f:8", "not admin, access or reader"},
		{"role: access", "role: admin", "f:8", "cannot be limited"},
		{"[tools]", "[]", "f:8", "would mean all"},
		{"ranges:", "range:", "f:8", "ranges"},
	} {
		_, err := ParseIn(dir, "f", []byte(strings.Replace(good, c[0], c[1], 1)))
		if err == nil || !strings.HasPrefix(err.Error(), c[2]) || !strings.Contains(err.Error(), c[3]) {
			t.Errorf("with %s: got %v, want %s and %s", c[1], err, c[2], c[3])
		}
	}
}
