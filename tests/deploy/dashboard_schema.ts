// What a dashboard's file may hold, from Grafana's own types. test_monitoring.py appends the file.

import type { Dashboard, DataQuery, FieldConfig, GraphFieldConfig, Panel } from "@grafana/schema";
import type { Options as Stat } from "@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen";
import type { Options as TimeSeries } from "@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";

// JSON has an enum's value, not the enum. Grafana fills in the fields that are left out.
type AsJson<T> = T extends string ? `${T}` : T extends object ? { [Key in keyof T]?: AsJson<T[Key]> } : T;

// The package leaves each data source's and each panel's fields open, so they are narrowed here.
type Query = DataQuery & { expr: string; legendFormat: string; instant: boolean };
type PanelOf<Type, Options, Custom> = AsJson<
  Omit<Panel, "type" | "options" | "targets" | "fieldConfig"> & {
    options: Options;
    targets: Query[];
    fieldConfig: Omit<NonNullable<Panel["fieldConfig"]>, "defaults"> & { defaults: Omit<FieldConfig, "custom"> & { custom: Custom } };
  }
> & { type: Type };

type File = AsJson<Omit<Dashboard, "panels">> & {
  panels: (PanelOf<"stat", Stat, never> | PanelOf<"timeseries", TimeSeries, GraphFieldConfig>)[];
};
