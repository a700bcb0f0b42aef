// Package manifest reads Compose projects, through Compose's own loader, and Podman's quadlets.
package manifest

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"github.com/compose-spec/compose-go/v2/consts"
	"github.com/compose-spec/compose-go/v2/loader"
	"github.com/compose-spec/compose-go/v2/types"
	"go.yaml.in/yaml/v3"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/platform/docker"
	"github.com/berth/berth/internal/yamldoc"
)

// Matches reports whether doc is a Compose file. Other files have a map of
// services too, so it must have no key but Compose's, or be named as one.
func Matches(doc yamldoc.Node) bool {
	if !doc.Peek("services").IsMap() && !doc.Peek("include").IsList() {
		return false
	}
	if strings.Contains(strings.ToLower(filepath.Base(doc.Source().File)), "compose") {
		return true
	}
	isService := func(n yamldoc.Node) bool {
		return n.Peek("image").IsScalar() || n.Peek("build").Exists() || n.Peek("extends").Exists() || n.Peek("ports").IsList()
	}
	return hasOnlyComposesKeys(doc) && slices.ContainsFunc(doc.Peek("services").Children(), isService)
}

func hasOnlyComposesKeys(doc yamldoc.Node) bool {
	keys := []string{"version", "name", "services", "include", "networks", "volumes", "secrets", "configs", "models"}
	return !slices.ContainsFunc(doc.Children(), func(n yamldoc.Node) bool { return !slices.Contains(keys, n.Key()) && !strings.HasPrefix(n.Key(), "x-") })
}

// project has the loader merge the excerpt. An error of the loader's is at this place.
func (e *excerpt) project(at yamldoc.Source) (Project, error) {
	loaded, err := e.load()
	if err != nil {
		return Project{}, at.Errorf("not a valid Compose file: %.300v", err)
	}
	project := cmp.Or(e.name, filepath.Base(filepath.Dir(e.path)))
	if e.vars.fromFile[consts.ComposeProjectName] { // the environment's would make all projects one
		project = e.vars.values[consts.ComposeProjectName]
	}
	e.vars.used[consts.ComposeProfiles] = true
	active := strings.Split(e.vars.values[consts.ComposeProfiles], ",")
	for _, name := range slices.Sorted(maps.Keys(loaded.Services)) {
		config := loaded.Services[name]
		if strings.HasPrefix(name, basePrefix) && e.places[name] == nil {
			continue
		}
		service, err := e.service(name, config)
		if err != nil {
			return Project{}, err
		}
		w := service.Workload()
		w.Project, w.Bases = project, e.places[name].bases
		if !config.HasProfile(active) {
			w.Only = map[string]model.Condition{"a profile of " + project: {In: config.Profiles}}
		}
		e.workloads = append(e.workloads, w)
	}
	e.opens = slices.Sorted(maps.Keys(e.parsed))
	return e.Project, nil
}

// load has Compose's loader merge the files, follow extends, and bring every port into the long syntax.
func (e *excerpt) load() (project *types.Project, err error) {
	// Without validation, the loader trusts the shape of what it gets.
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%v", cause)
		}
	}()
	details := types.ConfigDetails{WorkingDir: filepath.Dir(e.path), Environment: types.Mapping{}}
	for _, root := range e.files {
		content, err := yaml.Marshal(root)
		if err != nil {
			return nil, err
		}
		details.ConfigFiles = append(details.ConfigFiles, types.ConfigFile{Filename: e.path, Content: content})
	}
	if len(details.ConfigFiles) == 0 {
		return &types.Project{}, nil
	}
	return loader.LoadWithContext(context.Background(), details, func(o *loader.Options) {
		o.SetProjectName("plan", true)
		o.Profiles = []string{"*"}
		o.MaxNodeVisits = 2 * yamldoc.MaxNodes
		o.SkipValidation, o.SkipConsistencyCheck, o.SkipNormalization = true, true, true
		o.SkipResolveEnvironment, o.SkipResolveLabels = true, true
	})
}

// service turns a loaded service into the rules' input, with the lines that the excerpt has noted.
func (e *excerpt) service(name string, loaded types.ServiceConfig) (docker.Service, error) {
	places := e.places[name]
	for base, depth := e.places[places.extends], 0; base != nil && depth < yamldoc.MaxDepth; base, depth = e.places[base.extends], depth+1 {
		places.inherit(base)
	}
	s := docker.Service{Name: name, Source: places.source, NetworkMode: loaded.NetworkMode, Replicas: loaded.GetScale(), Swarm: e.swarm != "", SwarmSign: e.swarm, Labels: api.Labels(loaded.Labels)}
	if len(name) > api.MaxName {
		return s, s.Source.Errorf("the service's name is longer than the limit of %d characters", api.MaxName)
	}
	published, err := places.blocks(loaded.Ports, true, s.Swarm)
	if err != nil {
		return s, err
	}
	var exposed []types.ServicePortConfig
	for _, text := range loaded.Expose {
		parsed, err := types.ParsePortConfig(text)
		if err != nil {
			return s, s.Source.Errorf("expose %.80q: %w", text, err)
		}
		exposed = append(exposed, parsed...)
	}
	unpublished, err := places.blocks(exposed, false, false)
	s.Ports = append(published, unpublished...)
	if len(s.Ports) > api.MaxClaimPorts {
		return s, s.Source.Errorf("%w", model.ErrTooManyPorts)
	}
	return s, err
}

// blocks puts ports in the file's order, and joins those that the loader has made of one span.
func (places *servicePlaces) blocks(loaded []types.ServicePortConfig, published, swarm bool) ([]docker.Port, error) {
	entryOf := func(p types.ServicePortConfig) entry { return places.entries[keyOf(p, published)] }
	slices.SortStableFunc(loaded, func(a, b types.ServicePortConfig) int {
		return cmp.Or(cmp.Compare(entryOf(a).position, entryOf(b).position), cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.Target, b.Target))
	})
	var all []docker.Port
	for i, config := range loaded {
		p, err := portOf(config, cmp.Or(entryOf(config).source, places.source), published)
		if err != nil {
			return nil, err
		}
		if p.Ingress = swarm && config.Mode != "host"; i == 0 || entryOf(loaded[i-1]) != entryOf(config) || !all[len(all)-1].Extend(p) {
			all = append(all, p)
		}
	}
	return all, nil
}

func portOf(config types.ServicePortConfig, at yamldoc.Source, published bool) (docker.Port, error) {
	p := docker.Port{Name: config.Name, Source: at, Target: api.TargetPort(config.Target), Count: 1, Protocol: config.Protocol, Published: published}
	if p.Target == 0 {
		return p, at.Errorf("the port has no target; give the container's port")
	}
	if config.HostIP != "" {
		address, err := netip.ParseAddr(strings.Trim(config.HostIP, "[]"))
		if err != nil {
			return p, at.Errorf("host_ip %.60q is not an IP address", config.HostIP)
		}
		p.HostIP = address
	}
	if config.Published == "" || config.Published == "0" {
		return p, nil
	}
	spans, err := api.ParseSpans(config.Published)
	if err != nil || len(spans) != 1 {
		return p, at.Errorf("published %.60q is not a port, or a span such as 7000-7099", config.Published)
	}
	p.Host = spans[0]
	return p, nil
}
