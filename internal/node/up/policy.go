package up

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/disk"
)

// policy is what a file says of the whole cluster, in digests: its ranges, sources and services.
type policy struct {
	// Digest changes with any of it. It is empty for a host that has taken no file yet.
	Digest string `json:"digest"`
	// Parts has what the servers would show of each, under names such as "range game".
	Parts map[string]string `json:"parts,omitempty"`
	// Base has the Parts of an earlier file, while a claim keeps this one from being in force.
	Base map[string]string `json:"base,omitempty"`
}

// The parts that no agent's view shows.
const (
	signInPart  = "signIn"
	proxiesPart = "trustedProxies"
)

// inForce returns the parts that were last stored as they are written.
func (p policy) inForce() map[string]string {
	if p.Base != nil {
		return p.Base
	}
	return p.Parts
}

func digest[T any](value T) string {
	text, _ := json.Marshal(value) // the API's types always have an encoding
	return fmt.Sprintf("%.16x", sha256.Sum256(text))
}

func policyOf(file config.File) policy {
	p := policy{Digest: digest(api.Apply{Sources: file.Sources, Ranges: file.Ranges, Services: file.Services, Settings: file.Settings}), Parts: map[string]string{}}
	if file.Settings.SignIn != nil {
		p.Parts[signInPart] = digest(file.Settings.SignIn)
	}
	if file.Settings.TrustedProxies != nil {
		p.Parts[proxiesPart] = digest(file.Settings.TrustedProxies)
	}
	for _, r := range file.Ranges {
		p.Parts["range "+r.Name] = digest(r)
	}
	for _, s := range file.Services {
		p.Parts["service "+s.Name] = digest(slices.Compact(slices.Sorted(slices.Values(s.AllowFrom))))
	}
	for _, s := range file.Sources {
		shown := api.NamedSource{DNS: s.DNS, URL: s.Header().URL, Every: s.Every, Interface: s.Interface}
		if !s.Refreshes() {
			shown.Networks = s.Networks
		}
		p.Parts["source "+s.Name] = digest(shown)
	}
	return p
}

// asFile returns the cluster's policy as a file would have it.
func asFile(view api.View) config.File {
	return config.File{Sources: byName(view.Sources), Ranges: byName(view.Ranges), Services: byName(view.Services)}
}

func byName[T any](all map[string]T) (list []T) {
	for _, name := range slices.Sorted(maps.Keys(all)) {
		list = append(list, all[name])
	}
	return list
}

// differences names the parts that the cluster lacks or has otherwise, or is empty. It may have more.
func (p policy) differences(view api.View) string {
	cluster := policyOf(asFile(view))
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(p.Parts)), func(name string) bool {
		return p.Parts[name] == cluster.Parts[name] || name == signInPart || name == proxiesPart
	})
	return strings.Join(names, ", ")
}

func (h Host) policyPath() string { return filepath.Join(h.DataDir, "policy.json") }

// taken returns the policy that this host last took from its file.
func (h Host) taken() (p policy) {
	if text, err := os.ReadFile(h.policyPath()); err != nil || json.Unmarshal(text, &p) != nil {
		return policy{} // the file's then counts as new
	}
	return p
}

// take notes that the file's policy has been acted on.
func (h Host) take(p policy) {
	h.untaken.Store(nil)
	last := h.taken()
	if len(*h.kept.Load()) > 0 {
		p.Base = last.inForce()
	}
	if p.Digest == last.Digest && maps.Equal(p.Base, last.Base) {
		return
	}
	text, err := json.Marshal(p)
	if err == nil {
		err = disk.Replace(h.policyPath(), 0o600, text)
	}
	if err != nil {
		h.Runner.Log.Warn("cannot note the file's ranges, so the next start takes them for new", "error", err)
	}
}
