package manifest

import (
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/yamldoc"
)

// Input is a file that has been read.
type Input struct {
	Name string
	Data []byte
}

// sharedValues are the keys that the chart's values have in common with berth.yaml.
func sharedValues() []string {
	return []string{"sources", "ranges", "services", "signIn", "trustedProxies"}
}

// chartValues are the chart's other keys. A test compares both with its schema.
func chartValues() []string {
	return []string{"agent", "cloud", "commonLabels", "enabled", "global", "image", "kube", "logFormat", "logLevel", "metrics", "prune", "server", "signInSecret", "tls", "tokens", "uninstall"}
}

// subchart is the key under which a parent chart has Berth's values.
const subchart = "berth"

// IsOfCluster reports whether a file has Kubernetes objects or the chart's values, and so is no berth.yaml.
func IsOfCluster(in Input) (is bool) {
	// Whoever reads the file next tells of its mistakes.
	_ = yamldoc.Each(in.Name, in.Data, func(doc yamldoc.Node) {
		is = is || slices.ContainsFunc(append(chartValues(), "kind", subchart), func(key string) bool { return doc.Peek(key).Written() })
	})
	return is
}

// ClusterRanges returns the sources and ranges that the chart's values and PortRanges
// give a cluster. As in Helm, the ranges of later values replace those of earlier ones.
func ClusterRanges(inputs []Input) (config.File, error) {
	var parts config.Parts
	err := eachDefinition(inputs, func(values yamldoc.Node) {
		values.Only(append(sharedValues(), chartValues()...)...)
		parts.AddSources(values.Get("sources"))
	}, func(yamldoc.Node) {})
	if err != nil {
		return config.File{}, err
	}
	var ofValues, ofObjects []placedRange
	err = eachDefinition(inputs, func(values yamldoc.Node) {
		if values.Get("ranges").Written() {
			ofValues = nil
		}
		for _, item := range values.Get("ranges").Items() {
			ofValues = append(ofValues, placedRange{parts.Range(item, ""), item.Source()})
		}
	}, func(object yamldoc.Node) {
		ofObjects = append(ofObjects, placedRange{parts.Range(object.Get("spec"), object.Get("metadata", "name").Text()), object.Source()})
	})
	if err != nil {
		return config.File{}, err
	}
	all := append(ofValues, ofObjects...)
	if len(all) == 0 {
		return config.File{}, yamldoc.Source{File: inputs[0].Name}.Errorf("found no ranges; give the chart's values that list them, or PortRanges")
	}
	ranges, err := checkTogether(all)
	return config.File{Sources: parts.Sources(), Ranges: ranges}, err
}

type placedRange struct {
	api.Range
	at yamldoc.Source
}

func checkTogether(all []placedRange) ([]api.Range, error) {
	var ranges []api.Range
	for _, r := range all {
		ranges = append(ranges, r.Range)
	}
	ranges, err := api.NormalizeRanges(ranges)
	if i, ok := yamldoc.FieldIndex(err); ok {
		err = all[i].at.Errorf("%w", err)
	}
	return ranges, err
}

// eachDefinition visits the chart's values and the PortRanges, and passes over other objects.
func eachDefinition(inputs []Input, values, portRange func(yamldoc.Node)) error {
	for _, in := range inputs {
		err := yamldoc.Each(in.Name, in.Data, func(doc yamldoc.Node) {
			switch {
			case Matches(doc):
				EachObject(doc, func(object yamldoc.Node, kind string) {
					if kind == "portrange" && apiGroup(object) == "berth.dev" {
						portRange(object)
					}
				})
			case doc.Get(subchart).Exists():
				values(doc.Get(subchart))
			default:
				values(doc)
			}
		})
		if err != nil {
			return err
		}
	}
	return nil
}
