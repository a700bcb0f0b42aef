package config

import (
	"net/netip"
	"path/filepath"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/yamldoc"
)

// readSettings reads files from dir, or refuses them if that is empty.
func readSettings(doc yamldoc.Node, dir string, sources namedSources) (settings api.Settings) {
	if proxies := filled(doc.Get("trustedProxies")); proxies.Exists() {
		for _, item := range proxies.Items() {
			checkProxy(item)
		}
		settings.TrustedProxies = append([]api.Source{}, sources.expand(proxies)...)
	}
	if n := filled(doc.Get("signIn")); n.Exists() {
		n.Only("issuer", "clientID", "clientSecretFile", "caFile", "url", "scopes", "nameClaim", "groupsClaim", "for", "groups")
		text := func(key string) string { return strings.TrimSpace(filled(n.Get(key)).Text()) }
		settings.SignIn = &api.Provider{
			Issuer: text("issuer"), ClientID: text("clientID"), URL: text("url"), NameClaim: text("nameClaim"), GroupsClaim: text("groupsClaim"),
			ClientSecret: readBeside(n.Get("clientSecretFile"), dir), CA: readBeside(n.Get("caFile"), dir),
			Scopes: each(filled(n.Get("scopes")), yamldoc.Node.Text), Groups: each(filled(n.Get("groups")), readGroup),
		}
		if lasts := filled(n.Get("for")); lasts.Exists() {
			settings.SignIn.For = api.Duration(duration(lasts, 0))
		}
	}
	settings, err := settings.Normalize()
	doc.Check(err)
	return settings
}

func readGroup(n yamldoc.Node) api.Group {
	n.Only("name", "role", "ranges", "services")
	limit := func(key string) []string {
		names := each(filled(n.Get(key)), yamldoc.Node.Text)
		if n.Get(key).IsList() && len(names) == 0 {
			n.Get(key).Failf("an empty %s would mean all of them; name some, or remove the key", key)
		}
		return names
	}
	return api.Group{Name: n.Get("name").Text(), Role: api.Role(n.Get("role").Word()), Ranges: limit("ranges"), Services: limit("services")}
}

// readBeside returns the text of the file that a key names, if it names one.
func readBeside(n yamldoc.Node, dir string) string {
	path := strings.TrimSpace(filled(n).Text())
	if path == "" {
		return ""
	}
	if dir == "" {
		n.Failf("there are no files beside this berth.yaml; set signIn with berth apply")
		return ""
	}
	if !filepath.IsAbs(path) {
		path = filepath.Join(dir, path)
	}
	data, err := yamldoc.ReadFile(path)
	text := strings.TrimSpace(strings.TrimPrefix(string(data), "\ufeff"))
	if err != nil {
		n.Failf("%s: %v", n.Key(), err)
	} else if text == "" {
		n.Failf("%s: %s is empty", n.Key(), path)
	}
	return text
}

// checkProxy refuses a host name or a URL, for which a range would be advised a named source that no proxy can be.
func checkProxy(n yamldoc.Node) {
	if !n.IsScalar() {
		return
	}
	if _, err := netip.ParsePrefix(n.Word()); err != nil && api.Source(n.Word()).Check() != nil {
		n.Failf("proxy %.253q is not an address or a CIDR; in place of a host name, list the addresses from which it calls the servers", n.Text())
	}
}
